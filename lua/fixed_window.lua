-- Serves aligned windows too: they differ only in where a window opens.
function algorithms.fixed_window(is_aligned)
  local FORMAT, BYTES = '<I4dddd', 36
  local window = {}

  function window.new(generation)
    return { generation = generation, written = now, locked_until = 0, ends = 0, units = 0 }
  end

  function window.load(_, value, quota)
    if not value or #value ~= BYTES then return nil end
    local generation, written, locked_until, ends, units = decode(FORMAT, value)
    if are_times(written, locked_until) and is_whole(ends, written + quota.period)
      and is_whole(units, MAX_USED) then
      return { generation = generation, written = written, locked_until = locked_until,
        ends = ends, units = units }
    end
  end

  function window.is_within(counter, _, at, most)
    return (at < counter.ends and counter.units or 0) <= most
  end

  function window.take(counter, quota, at, units)
    if at >= counter.ends then
      local start = is_aligned and at - at % quota.period or at
      counter.ends, counter.units = start + quota.period, 0
    end
    counter.units = min(counter.units + units, MAX_USED)
  end

  function window.give_back(counter, quota, _, units, charged_at)
    if charged_at + quota.period >= counter.ends then
      counter.units = max(counter.units - units, 0)
    end
  end

  function window.expires(counter)
    return counter.ends
  end

  function window.value(counter)
    return encode(FORMAT, counter.generation, counter.written, counter.locked_until,
      counter.ends, counter.units)
  end

  return window
end

function algorithms.aligned_window()
  return algorithms.fixed_window(true)
end
