-- The state is the counts of two aligned windows. As stored, the current one holds the last write.
if uses_sliding_window == 1 then
  local FORMAT = '<I4dddd'

  local function windows_between(earlier, later, period)
    return ((later - later % period) - (earlier - earlier % period)) / period
  end

  -- The two counts, some windows later.
  local function roll(previous, current, windows)
    if windows == 0 then return previous, current end
    return windows == 1 and current or 0, 0
  end

  local function store(period, generation, written, locked_until, previous, current)
    local value = pack_bytes(FORMAT, generation, written, locked_until, previous, current)
    local fading, faded_by = previous, written - written % period + period
    if current > 0 then fading, faded_by = current, faded_by + period end
    if fading == 0 then return value, 0 end
    -- A fading count is rounded down, so it is nothing a little before its window has passed.
    return value, faded_by - math.floor((period - 1) / fading)
  end

  local function read(value, quota, _, new_generation)
    local BYTES = 36
    if value and #value == BYTES then
      local generation, written, locked_until, previous, current = unpack_bytes(FORMAT, value)
      if has_sound_times(written, locked_until)
        and previous >= 0 and previous <= MAX_USED and previous % 1 == 0
        and current >= 0 and current <= MAX_USED and current % 1 == 0
      then
        local period, at = quota.period, written > now and written or now
        local forgives, full = quota.forgives, quota.capacity
        if forgives and (previous > full or current > full)
          and (written < forgives.before or forgives.from_limit < math.huge)
        then
          generation, previous, current = (generation + 1) % 2 ^ 32, math.min(previous, full), math.min(current, full)
          value = pack_bytes(FORMAT, generation, written, locked_until, previous, current)
        end
        previous, current = roll(previous, current, windows_between(written, at, period))
        local used = current
        if previous > 0 then used = used + multiply_divide(previous, period - at % period, period) end
        return value, generation, written, locked_until, at, used, previous, current
      end
    end
    return pack_bytes(FORMAT, new_generation, now, 0, 0, 0), new_generation, now, 0, now, 0, 0, 0
  end

  local function take(quota, units, generation, locked_until, at, previous, current)
    return store(quota.period, generation, at, locked_until, previous, math.min(current + units, MAX_USED))
  end

  sliding_window = { read = read, take = take }

  if locks_or_refunds == 1 then
    function sliding_window.lock(value, quota, locked_until)
      local generation, written, _, previous, current = unpack_bytes(FORMAT, value)
      return store(quota.period, generation, written, locked_until, previous, current)
    end

    function sliding_window.give_back(value, quota, units, at, ticket)
      local generation, written, locked_until, previous, current = unpack_bytes(FORMAT, value)
      previous, current = roll(previous, current, windows_between(written, at, quota.period))
      local windows_ago = windows_between(ticket.at, at, quota.period)
      if windows_ago == 0 then current = math.max(current - units, 0) end
      if windows_ago == 1 then previous = math.max(previous - units, 0) end
      return store(quota.period, generation, at, locked_until, previous, current)
    end
  end
end
