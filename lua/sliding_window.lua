-- "current" is the count of the aligned window that holds the last write.
function algorithms.sliding_window()
  local FORMAT, BYTES = '<I4dddd', 36
  local window = {}

  local function windows_between(earlier, later, period)
    return floor(later / period) - floor(earlier / period)
  end

  local function rolled(counter, period, at)
    local passed = windows_between(counter.written, at, period)
    if passed == 0 then return counter.previous, counter.current end
    return passed == 1 and counter.current or 0, 0
  end

  function window.new(generation)
    return { generation = generation, written = now, locked_until = 0, previous = 0, current = 0 }
  end

  function window.load(_, value)
    if not value or #value ~= BYTES then return nil end
    local generation, written, locked_until, previous, current = decode(FORMAT, value)
    if are_times(written, locked_until) and is_whole(previous, MAX_USED) and is_whole(current, MAX_USED) then
      return { generation = generation, written = written, locked_until = locked_until,
        previous = previous, current = current }
    end
  end

  function window.is_within(counter, quota, at, most)
    local period = quota.period
    local previous, current = rolled(counter, period, at)
    return muldiv(previous, period - at % period, period) + current <= most
  end

  function window.take(counter, quota, at, units)
    local previous, current = rolled(counter, quota.period, at)
    counter.previous, counter.current = previous, min(current + units, MAX_USED)
  end

  function window.give_back(counter, quota, at, units, charged_at)
    local previous, current = rolled(counter, quota.period, at)
    local passed = windows_between(charged_at, at, quota.period)
    if passed == 0 then current = max(current - units, 0) end
    if passed == 1 then previous = max(previous - units, 0) end
    counter.previous, counter.current = previous, current
  end

  function window.expires(counter, quota)
    local period = quota.period
    local gone, fading = counter.written - counter.written % period + period, counter.previous
    if counter.current > 0 then gone, fading = gone + period, counter.current end
    return fading > 0 and gone - floor((period - 1) / fading) or 0
  end

  function window.value(counter)
    return encode(FORMAT, counter.generation, counter.written, counter.locked_until,
      counter.previous, counter.current)
  end

  return window
end
