-- The state is the first instant after the window, and the units used in it. This serves aligned
-- windows too, which differ only in where a window opens.
if uses_fixed_window == 1 then
  local FORMAT = '<I4dddd'

  -- Even an unused window is kept to its end, because a refund does not move it.
  local function store(generation, written, locked_until, ends, used)
    return pack_bytes(FORMAT, generation, written, locked_until, ends, used), ends
  end

  local function read(value, quota, _, new_generation)
    local BYTES = 36
    if value and #value == BYTES then
      local generation, written, locked_until, ends, used = unpack_bytes(FORMAT, value)
      if has_sound_times(written, locked_until)
        and ends >= 0 and ends <= written + quota.period and ends % 1 == 0
        and used >= 0 and used <= MAX_USED and used % 1 == 0
      then
        local at = written > now and written or now
        if at >= ends then used = 0 end
        return value, generation, written, locked_until, at, used, ends, used
      end
    end
    return pack_bytes(FORMAT, new_generation, now, 0, 0, 0), new_generation, now, 0, now, 0, 0, 0
  end

  local function take(quota, units, generation, locked_until, at, ends, used)
    if at >= ends then
      local opens = quota.is_aligned and at - at % quota.period or at
      ends = opens + quota.period
    end
    return store(generation, at, locked_until, ends, math.min(used + units, MAX_USED))
  end

  fixed_window = { read = read, take = take }

  if locks_or_refunds == 1 then
    function fixed_window.lock(value, _, locked_until)
      local generation, written, _, ends, used = unpack_bytes(FORMAT, value)
      return store(generation, written, locked_until, ends, used)
    end

    function fixed_window.give_back(value, quota, units, at, ticket)
      local generation, _, locked_until, ends, used = unpack_bytes(FORMAT, value)
      local was_charged_in_this_window = ticket.at + quota.period >= ends
      if was_charged_in_this_window then used = math.max(used - units, 0) end
      return store(generation, at, locked_until, ends, used)
    end
  end
end
