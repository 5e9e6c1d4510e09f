-- The program's header, and the time.
--
-- The files are joined into one script, in the order that script.rs lists. There is no "#!lua" line,
-- because Redis 6.2 cannot parse one.
--
-- Redis keeps nothing between calls, so every function and table here is made anew for each. Two
-- habits follow from that. A part that a call may not need stands inside an "if", on a flag from the
-- header. And a counter travels as arguments and results, which cost no allocation.

local ceil, pack_bytes, unpack_bytes = math.ceil, struct.pack, struct.unpack

-- Numbers are doubles. The sum of two below this is still exact.
local EXACT = 2 ^ 52
local MAX_USED = 1999999999999998

-- The kinds of instruction.
local DECIDE, JUDGE, JUDGE_IN_SHADOW, APPLY, REPEAT, REFUND, RESET, PAUSE, RENEW = 1, 2, 3, 4, 5, 6, 7, 8, 9

local program = ARGV[1]
local now, expiry_margin, random_generation, quota_count,
  uses_token_bucket, uses_fixed_window, uses_sliding_window, uses_sliding_log, uses_in_flight, uses_calendar,
  locks_or_refunds, has_repeats, is_lone_take, after_header = unpack_bytes('<ddI4HBBBBBBBBB', program)

-- Microseconds since the Unix epoch. It is read once, since TIME can advance during a script.
if now < 0 then
  local time = redis.pcall('TIME')
  if time.err then return redis.error_reply('NOCLOCK ' .. time.err) end
  now = time[1] * 1000000 + time[2]
end
