-- Most decisions admit a request to a bucket. This does that in straight lines, with the result that
-- token_bucket.lua would give: the new value, and the instant from which nothing is used. It gives
-- nothing for whatever is out of the ordinary: a denial, a lockout, a change of plan, a damaged value
-- or a level too large to be exact.
--
-- It uses no local of the script, since each that a function captures costs the call an allocation.
local function take_as_usual(value, at, period, limit, capacity, taken, generation)
  local FORMAT, BYTES, MOST_EXACT = '<I4dddddd', 52, 2 ^ 52
  local level, total = 0, 0
  if value then
    if #value ~= BYTES then return end
    local written, locked_until, units, fraction, last_limit
    generation, written, locked_until, units, fraction, last_limit, total = struct.unpack(FORMAT, value)
    local is_usual = locked_until == 0 and last_limit == limit
      and written >= 0 and written <= at and written % 1 == 0
      and units >= 0 and units * period < MOST_EXACT and units % 1 == 0
      and fraction >= 0 and fraction < period and fraction % 1 == 0
      and total >= 0 and total + taken <= MOST_EXACT and total % 1 == 0
    if not is_usual then return end
    level = units * period + fraction - (at - written) * limit
  end
  -- Older tickets are void once their charges have drained.
  if level <= 0 then generation, level, total = (generation + 1) % 2 ^ 32, 0, 0 end
  level = level + taken * period
  if level >= MOST_EXACT or level > capacity * period or limit == 0 then return end

  local fraction = level % period
  local units = (level - fraction) / period
  return struct.pack(FORMAT, generation, at, 0, units, fraction, limit, total + taken), at + math.ceil(level / limit)
end

-- The usual call of a quiet service, and nearly every call on a cluster, is one such take. Building the
-- rest of the script would cost more than doing it.
if is_lone_take == 1 then
  -- "c47" passes over the end of the one quota and the start of the one instruction.
  local _, period, limit, capacity, _, taken = unpack_bytes('<Bdddc47d', program, after_header)
  local key = KEYS[1]
  local stored = redis.call('MGET', key)[1]
  local value, expires = take_as_usual(stored, now, period, limit, capacity, taken, random_generation)
  local millis = value and ceil((expires - now + expiry_margin) / 1000)
  -- '%d' may have only 32 bits.
  if value and millis < 2 ^ 31 then
    redis.call('PSETEX', key, ('%d'):format(millis), value)
    -- The time, that something was written, and that the check fitted.
    return pack_bytes('<dBB', now, 1, 1) .. value
  end
end
