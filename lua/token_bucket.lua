-- The amount used is whole units plus a fraction, which counts in 1/period of a unit.
function algorithms.token_bucket()
  local FORMAT, BYTES = '<I4dddddd', 52
  local bucket = {}

  local function minus(units, fraction, less_units, less_fraction, period)
    units, fraction = units - less_units, fraction - less_fraction
    if fraction < 0 then units, fraction = units - 1, fraction + period end
    if units < 0 then return 0, 0 end
    return units, fraction
  end

  -- It refills at the larger of the caller's limit and the limit at its last charge.
  local function drained(counter, rate, period, at)
    if rate < counter.limit then rate = counter.limit end
    local level, refill = counter.units * period + counter.fraction, (at - counter.written) * rate
    if level < EXACT then
      if refill >= level then return 0, 0 end
      local fraction = (level - refill) % period
      return (level - refill - fraction) / period, fraction
    end
    local units, fraction = muldiv(at - counter.written, rate, period)
    return minus(counter.units, counter.fraction, units, fraction, period)
  end

  function bucket.new(generation)
    return { generation = generation, written = now, locked_until = 0,
      units = 0, fraction = 0, limit = 0, total = 0 }
  end

  function bucket.load(_, value, quota)
    if not value or #value ~= BYTES then return nil end
    local generation, written, locked_until, units, fraction, limit, total = decode(FORMAT, value)
    if are_times(written, locked_until) and is_whole(units, MAX_USED)
      and is_whole(fraction, quota.period - 1) and is_whole(total, EXACT)
      and (limit == quota.limit or is_whole(limit, MAX_USED)) and (limit > 0 or units + fraction == 0) then
      return { generation = generation, written = written, locked_until = locked_until,
        units = units, fraction = fraction, limit = limit, total = total }
    end
  end

  function bucket.is_within(counter, quota, at, most)
    if counter.units < most then return true end
    local units, fraction = drained(counter, quota.limit, quota.period, at)
    return units < most or (units == most and fraction == 0)
  end

  function bucket.take(counter, quota, at, taken)
    local units, fraction = counter.units, counter.fraction
    if at > counter.written then
      units, fraction = drained(counter, quota.limit, quota.period, at)
    end
    if taken > MAX_USED then taken = MAX_USED end
    local total = counter.total + taken
    if units + fraction == 0 or quota.limit < counter.limit or total > EXACT then
      counter.generation, total = (counter.generation + 1) % 2 ^ 32, taken
    end
    units = units + taken
    if units >= quota.ceiling then units, fraction = quota.ceiling, 0 end
    counter.units, counter.fraction, counter.limit, counter.total = units, fraction, quota.limit, total
  end

  function bucket.give_back(counter, quota, at, refund, charged_at, total_after_charge)
    local period = quota.period
    local units, fraction = drained(counter, counter.limit, period, at)

    local refilled, refilled_fraction = muldiv(at - charged_at, counter.limit, period)
    local given, given_fraction = minus(refund, 0, refilled, refilled_fraction, period)

    local charged_since = max(counter.total - total_after_charge, 0)
    local above, above_fraction = minus(units, fraction, charged_since, 0, period)
    if above >= refund then above, above_fraction = refund, 0 end

    if above > given or (above == given and above_fraction > given_fraction) then
      given, given_fraction = above, above_fraction
    end
    counter.units, counter.fraction = minus(units, fraction, given, given_fraction, period)
  end

  function bucket.expires(counter, quota)
    local level = counter.units * quota.period + counter.fraction
    if level == 0 then return 0 end
    if level < EXACT then return counter.written + ceil(level / counter.limit) end
    local time, remainder = muldiv(counter.units, quota.period, counter.limit)
    return counter.written + time + ceil((remainder + counter.fraction) / counter.limit)
  end

  function bucket.value(counter)
    return encode(FORMAT, counter.generation, counter.written, counter.locked_until,
      counter.units, counter.fraction, counter.limit, counter.total)
  end

  return bucket
end
