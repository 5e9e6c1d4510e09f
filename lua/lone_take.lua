-- The usual call of a quiet service, and nearly every call on a cluster, takes units from one bucket.
-- Building the rest of the script would cost more than doing that, so it is done here first, in
-- straight lines. Whatever is out of the ordinary falls through, with nothing written: a denial, a
-- lockout, a change of plan, a damaged value or a level too large to be exact.
if is_lone_take == 1 then
  -- As in token_bucket.lua.
  local FORMAT, BYTES = '<I4dddddd', 52
  -- "c31" passes over the end of the one quota and the start of the one instruction.
  local _, period, limit, capacity, _, units_taken = unpack_bytes('<Bdddc31d', program, after_header)
  local key = KEYS[1]
  local value = redis.call('MGET', key)[1]
  local generation, level, total = random_generation, nil, 0
  if not value then
    level = 0
  elseif #value == BYTES then
    local written, locked_until, units, fraction, last_limit
    generation, written, locked_until, units, fraction, last_limit, total = unpack_bytes(FORMAT, value)
    if locked_until == 0 and last_limit == limit
      and written >= 0 and written <= now and written % 1 == 0
      and units >= 0 and units * period < EXACT and units % 1 == 0
      and fraction >= 0 and fraction < period and fraction % 1 == 0
      and total >= 0 and total + units_taken <= EXACT and total % 1 == 0
    then
      level = units * period + fraction - (now - written) * limit
    end
  end

  if level then
    -- Older tickets are void once their charges have drained.
    if level <= 0 then generation, level, total = (generation + 1) % 2 ^ 32, 0, 0 end
    level = level + units_taken * period
    local millis = ceil((ceil(level / limit) + expiry_margin) / 1000)
    -- '%d' may have only 32 bits.
    if level < EXACT and level <= capacity * period and millis < 2 ^ 31 then
      local fraction = level % period
      local units = (level - fraction) / period
      value = pack_bytes(FORMAT, generation, now, 0, units, fraction, limit, total + units_taken)
      redis.call('PSETEX', key, ('%d'):format(millis), value)
      -- The time, that something was written, and that the check fitted.
      return pack_bytes('<dBB', now, 1, 1) .. value
    end
  end
end
