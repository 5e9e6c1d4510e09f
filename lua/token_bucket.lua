-- The state is the amount used, the limit at the last charge, and the total charged in this
-- generation. An amount is whole units and a fraction, which counts in 1/period of a unit. As one
-- number, units * period + fraction, it is a "level", which is quicker but may not be exact.
if uses_token_bucket == 1 then
  local FORMAT = '<I4dddddd'

  -- One amount less another, and no less than nothing.
  local function subtract(units, fraction, less_units, less_fraction, period)
    units, fraction = units - less_units, fraction - less_fraction
    if fraction < 0 then units, fraction = units - 1, fraction + period end
    if units < 0 then return 0, 0 end
    return units, fraction
  end

  -- What is left of an amount after "elapsed" microseconds at "limit" units a period.
  local function drain(units, fraction, elapsed, limit, period)
    local level = units * period + fraction
    if level >= EXACT then
      local refilled_units, refilled_fraction = multiply_divide(elapsed, limit, period)
      return subtract(units, fraction, refilled_units, refilled_fraction, period)
    end
    level = level - elapsed * limit
    if level <= 0 then return 0, 0 end
    fraction = level % period
    return (level - fraction) / period, fraction
  end

  local function store(period, generation, written, locked_until, units, fraction, limit, total)
    local value = pack_bytes(FORMAT, generation, written, locked_until, units, fraction, limit, total)
    local level = units * period + fraction
    if level == 0 then return value, 0 end
    if level < EXACT then return value, written + ceil(level / limit) end
    local time, remainder = multiply_divide(units, period, limit)
    return value, written + time + ceil((remainder + fraction) / limit)
  end

  local function read(value, quota, _, new_generation)
    local BYTES = 52
    if value and #value == BYTES then
      local generation, written, locked_until, units, fraction, limit, total = unpack_bytes(FORMAT, value)
      local period, callers_limit = quota.period, quota.limit
      if has_sound_times(written, locked_until)
        and units >= 0 and units <= MAX_USED and units % 1 == 0
        and fraction >= 0 and fraction < period and fraction % 1 == 0
        and total >= 0 and total <= EXACT and total % 1 == 0
        and (limit == callers_limit or (limit >= 0 and limit <= MAX_USED and limit % 1 == 0))
        and (limit > 0 or units + fraction == 0)
      then
        local at = written > now and written or now
        local forgives, full = quota.forgives, quota.capacity
        if forgives and (units > full or (units == full and fraction > 0))
          and (written < forgives.before or (limit > callers_limit and limit >= forgives.from_limit))
        then
          generation, units, fraction = (generation + 1) % 2 ^ 32, full, 0
          value = pack_bytes(FORMAT, generation, written, locked_until, units, fraction, limit, total)
        end
        -- After a change of plan, the bucket refills at the old rate or the new one, whichever is faster,
        -- until the next charge.
        local better_limit = limit > callers_limit and limit or callers_limit
        units, fraction = drain(units, fraction, at - written, better_limit, period)
        local used = fraction > 0 and units + 1 or units
        return value, generation, written, locked_until, at, used, units, fraction, limit, total
      end
    end
    return pack_bytes(FORMAT, new_generation, now, 0, 0, 0, 0, 0), new_generation, now, 0, now, 0, 0, 0, 0, 0
  end

  local function take(quota, taken, generation, locked_until, at, units, fraction, last_limit, total)
    local limit, ceiling = quota.limit, quota.ceiling
    if taken > MAX_USED then taken = MAX_USED end
    total = total + taken
    -- Older tickets are void once their charges have drained. They are also void once the limit
    -- falls, since give_back could no longer bound what has been refilled.
    if units + fraction == 0 or limit < last_limit or total > EXACT then
      generation, total = (generation + 1) % 2 ^ 32, taken
    end
    units = units + taken
    if units >= ceiling then units, fraction = ceiling, 0 end
    return store(quota.period, generation, at, locked_until, units, fraction, limit, total)
  end

  token_bucket = { read = read, take = take }

  if locks_or_refunds == 1 then
    function token_bucket.lock(value, quota, locked_until)
      local generation, written, _, units, fraction, limit, total = unpack_bytes(FORMAT, value)
      return store(quota.period, generation, written, locked_until, units, fraction, limit, total)
    end

    -- Returns only what is left of the charge, as give_back in token_bucket.rs explains.
    function token_bucket.give_back(value, quota, refund, at, ticket)
      local generation, written, locked_until, units, fraction, limit, total = unpack_bytes(FORMAT, value)
      local period = quota.period
      units, fraction = drain(units, fraction, at - written, limit, period)

      local given, given_fraction = drain(refund, 0, at - ticket.at, limit, period)
      local above, above_fraction = subtract(units, fraction, math.max(total - ticket.total, 0), 0, period)
      if above >= refund then above, above_fraction = refund, 0 end
      if above > given or (above == given and above_fraction > given_fraction) then
        given, given_fraction = above, above_fraction
      end

      units, fraction = subtract(units, fraction, given, given_fraction, period)
      return store(period, generation, at, locked_until, units, fraction, limit, total)
    end
  end
end
