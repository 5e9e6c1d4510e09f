-- The amount used is whole units plus a fraction, which counts in 1/period of a unit.
function algorithms.token_bucket()
  local FORMAT, BYTES = '<I4dddddd', 52
  local units, fraction, limit, total
  local bucket = {}

  local function minus(whole, part, less_whole, less_part, period)
    whole, part = whole - less_whole, part - less_part
    if part < 0 then whole, part = whole - 1, part + period end
    if whole < 0 then return 0, 0 end
    return whole, part
  end

  -- It refills at the larger of the caller's limit and the limit at its last charge.
  local function drained(rate, period, at)
    if rate < limit then rate = limit end
    local level = units * period + fraction
    if level < EXACT then
      level = level - (at - written) * rate
      if level <= 0 then return 0, 0 end
      local part = level % period
      return (level - part) / period, part
    end
    local whole, part = muldiv(at - written, rate, period)
    return minus(units, fraction, whole, part, period)
  end

  function bucket.open(value, quota)
    if not value or #value ~= BYTES then return false end
    generation, written, locked_until, units, fraction, limit, total = decode(FORMAT, value)
    return is_sound(units, MAX_USED, total, EXACT)
      and fraction >= 0 and fraction < quota.period and fraction % 1 == 0
      and (limit == quota.limit or is_whole(limit, MAX_USED)) and (limit > 0 or units + fraction == 0)
  end

  function bucket.clear()
    units, fraction, limit, total = 0, 0, 0, 0
  end

  function bucket.is_within(quota, at, most)
    if units < most then return true end
    local whole, part = drained(quota.limit, quota.period, at)
    return whole < most or (whole == most and part == 0)
  end

  function bucket.take(quota, at, taken)
    local new_limit = quota.limit
    if at > written then units, fraction = drained(new_limit, quota.period, at) end
    if taken > MAX_USED then taken = MAX_USED end
    total = total + taken
    if units + fraction == 0 or new_limit < limit or total > EXACT then
      generation, total = (generation + 1) % 2 ^ 32, taken
    end
    units, limit = units + taken, new_limit
    if units >= quota.ceiling then units, fraction = quota.ceiling, 0 end
  end

  function bucket.give_back(quota, at, refund, charged_at, total_after_charge)
    local period = quota.period
    units, fraction = drained(limit, period, at)

    local refilled, refilled_fraction = muldiv(at - charged_at, limit, period)
    local given, given_fraction = minus(refund, 0, refilled, refilled_fraction, period)

    local charged_since = max(total - total_after_charge, 0)
    local above, above_fraction = minus(units, fraction, charged_since, 0, period)
    if above >= refund then above, above_fraction = refund, 0 end

    if above > given or (above == given and above_fraction > given_fraction) then
      given, given_fraction = above, above_fraction
    end
    units, fraction = minus(units, fraction, given, given_fraction, period)
  end

  function bucket.close(quota)
    local value = encode(FORMAT, generation, written, locked_until, units, fraction, limit, total)
    local level = units * quota.period + fraction
    if level == 0 then return value, 0 end
    if level < EXACT then return value, written + (level + -level % limit) / limit end
    local time, remainder = muldiv(units, quota.period, limit)
    return value, written + time + ceil((remainder + fraction) / limit)
  end

  return bucket
end
