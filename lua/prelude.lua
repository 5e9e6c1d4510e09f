-- What every file of the script shares. The files are joined in the order that script.rs lists.
-- There is no "#!lua" line, because Redis 6.2 cannot parse one.

local ceil, floor, min, max = math.ceil, math.floor, math.min, math.max
local call, format = redis.call, string.format
local encode, decode = struct.pack, struct.unpack

-- Numbers are doubles. The sum of two below this is still exact.
local EXACT = 2 ^ 52
local MAX_USED = 1999999999999998

-- Set once by batch.lua: microseconds since the Unix epoch.
local now

-- One counter is open at a time, in these variables and in its algorithm's, which are quicker than
-- a table for each counter.
local generation, written, locked_until

-- Each algorithm's file adds a function here that builds its operations, so that a call pays only
-- for the algorithms it uses. They are the twins of those in src/algorithm:
--
--   open(value, quota, key)         opens the stored counter, or is false if it is missing or damaged
--   clear()                         opens a counter that has nothing used
--   is_within(quota, at, units)     whether at most this many units are in use
--   take(quota, at, units)          adds units
--   give_back(quota, at, units, charged_at, total_after_charge)
--   close(quota)                    the value to store and reply, and when it is as good as new, or 0
local algorithms = {}

-- False for NaN too, which junk can decode to.
local function is_whole(number, at_most)
  return number >= 0 and number <= at_most and number % 1 == 0
end

-- Whether the open counter's two times, and the two counts that every algorithm has, could be real.
local function is_sound(first, first_at_most, second, second_at_most)
  return written >= 0 and written <= EXACT and first >= 0 and first <= first_at_most
    and second >= 0 and second <= second_at_most and written % 1 + first % 1 + second % 1 == 0
    and (locked_until == 0 or is_whole(locked_until, 1.5 * EXACT))
end

-- The quotient and remainder of a * b / divisor, exact even where a * b is not. A quotient past
-- 2^53 is approximate, which does no harm: it exceeds everything that it is compared with.
local function muldiv(a, b, divisor)
  local product = a * b
  if product < EXACT then
    local remainder = product % divisor
    return (product - remainder) / divisor, remainder
  end
  if a > b then a, b = b, a end
  local quotient, remainder = 0, 0
  local step_quotient, step_remainder = floor(b / divisor), b % divisor
  while a > 0 do
    local bit = a % 2
    if bit == 1 then
      quotient, remainder = quotient + step_quotient, remainder + step_remainder
      if remainder >= divisor then quotient, remainder = quotient + 1, remainder - divisor end
    end
    a = (a - bit) / 2
    step_quotient, step_remainder = step_quotient * 2, step_remainder * 2
    if step_remainder >= divisor then
      step_quotient, step_remainder = step_quotient + 1, step_remainder - divisor
    end
  end
  return quotient, remainder
end

-- Some Redis versions would pass a round number to a command in exponent form. '%d' is the quicker
-- format, but a C long may have only 32 bits.
local function digits(number)
  return format(number < 2 ^ 31 and '%d' or '%.0f', number)
end
