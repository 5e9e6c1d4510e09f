-- "current" is the count of the aligned window that holds the last write.
function algorithms.sliding_window()
  local FORMAT, BYTES = '<I4dddd', 36
  local previous, current
  local window = {}

  local function windows_between(earlier, later, period)
    return (later - later % period - earlier + earlier % period) / period
  end

  local function rolled(period, at)
    local passed = windows_between(written, at, period)
    if passed == 0 then return previous, current end
    return passed == 1 and current or 0, 0
  end

  function window.open(value)
    if not value or #value ~= BYTES then return false end
    generation, written, locked_until, previous, current = decode(FORMAT, value)
    return is_sound(previous, MAX_USED, current, MAX_USED)
  end

  function window.clear()
    previous, current = 0, 0
  end

  function window.is_within(quota, at, most)
    if previous + current <= most then return true end
    local period = quota.period
    local fading, whole = rolled(period, at)
    return muldiv(fading, period - at % period, period) + whole <= most
  end

  function window.take(quota, at, units)
    previous, current = rolled(quota.period, at)
    current = min(current + units, MAX_USED)
  end

  function window.give_back(quota, at, units, charged_at)
    previous, current = rolled(quota.period, at)
    local passed = windows_between(charged_at, at, quota.period)
    if passed == 0 then current = max(current - units, 0) end
    if passed == 1 then previous = max(previous - units, 0) end
  end

  function window.close(quota)
    local period = quota.period
    local gone, fading = written - written % period + period, previous
    if current > 0 then gone, fading = gone + period, current end
    return encode(FORMAT, generation, written, locked_until, previous, current),
      fading > 0 and gone - floor((period - 1) / fading) or 0
  end

  return window
end
