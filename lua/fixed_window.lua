-- Serves aligned windows too: they differ only in where a window opens.
function algorithms.fixed_window(is_aligned)
  local FORMAT, BYTES = '<I4dddd', 36
  local ends, used
  local window = {}

  function window.open(value, quota)
    if not value or #value ~= BYTES then return false end
    generation, written, locked_until, ends, used = decode(FORMAT, value)
    return is_sound(ends, written + quota.period, used, MAX_USED)
  end

  function window.clear()
    ends, used = 0, 0
  end

  function window.is_within(_, at, most)
    return (at < ends and used or 0) <= most
  end

  function window.take(quota, at, units)
    if at >= ends then
      local start = is_aligned and at - at % quota.period or at
      ends, used = start + quota.period, 0
    end
    used = min(used + units, MAX_USED)
  end

  function window.give_back(quota, _, units, charged_at)
    if charged_at + quota.period >= ends then used = max(used - units, 0) end
  end

  function window.close()
    return encode(FORMAT, generation, written, locked_until, ends, used), ends
  end

  return window
end

function algorithms.aligned_window()
  return algorithms.fixed_window(true)
end
