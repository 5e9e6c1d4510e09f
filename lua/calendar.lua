-- The state is the start of the window, the first instant after it, and the units used in it. Lua knows
-- no calendar, so the caller sends the windows around its own time, and the time here chooses among them.
local read_windows
if uses_calendar == 1 then
  local FORMAT, BYTES = '<I4ddddd', 44
  local SECOND, WINDOWS_SENT = 1000000, 3

  -- A window that was opened before the quota's exact end was known is lengthened to that end.
  local function true_end(quota, starts, ends)
    local is_short = starts >= quota.last_starts and starts < ends and ends < quota.exact_end
    return is_short and quota.exact_end or ends
  end

  -- Even an unused window is kept to its end, because a refund does not move it. One past the exact end is
  -- kept for as long as it might be lengthened.
  local function store(quota, generation, written, locked_until, starts, ends, used)
    local kept_until = ends > quota.exact_end and ends + quota.doubt or true_end(quota, starts, ends)
    return pack_bytes(FORMAT, generation, written, locked_until, starts, ends, used), kept_until
  end

  local function read(value, quota, _, new_generation)
    if value and #value == BYTES then
      local generation, written, locked_until, starts, ends, used = unpack_bytes(FORMAT, value)
      if has_sound_times(written, locked_until)
        and starts >= 0 and starts <= written and starts % SECOND == 0
        and ends >= starts and ends <= 1.5 * EXACT and ends % SECOND == 0
        and used >= 0 and used <= MAX_USED and used % 1 == 0
      then
        local at = written > now and written or now
        ends = true_end(quota, starts, ends)
        if at >= ends then used = 0 end
        return value, generation, written, locked_until, at, used, starts, ends, used
      end
    end
    return pack_bytes(FORMAT, new_generation, now, 0, 0, 0, 0), new_generation, now, 0, now, 0, 0, 0, 0
  end

  -- The start and the end of the window that holds the instant, if the caller sent it.
  local function window_at(quota, instant)
    local position = quota.windows_position
    for _ = 1, WINDOWS_SENT do
      local starts, ends
      starts, ends, position = unpack_bytes('<dd', program, position)
      if starts <= instant and instant < ends then return starts, ends end
    end
  end

  local function take(quota, units, generation, locked_until, at, starts, ends, used)
    if at >= ends then
      generation, starts, ends = (generation + 1) % 2 ^ 32, window_at(quota, at)
      -- The clock has gone back by more than a window since the last write. One of the mean length still limits.
      if not starts then
        starts = at - at % SECOND
        ends = starts + quota.period
      end
    end
    return store(quota, generation, at, locked_until, starts, ends, math.min(used + units, MAX_USED))
  end

  calendar = { read = read, take = take }

  -- Tells each calendar quota where its windows are in the program, and gives the position after them
  -- all. It gives nothing if the caller's clock is so far off that one of them lacks the present.
  function read_windows(quotas, position)
    for _, quota in ipairs(quotas) do
      if quota.algorithm == calendar then
        quota.windows_position, position = position, position + WINDOWS_SENT * 16
        quota.last_starts, quota.exact_end, quota.doubt, position = unpack_bytes('<ddd', program, position)
        if not window_at(quota, now) then return nil end
      end
    end
    return position
  end

  if locks_or_refunds == 1 then
    function calendar.lock(value, quota, locked_until)
      local generation, written, _, starts, ends, used = unpack_bytes(FORMAT, value)
      return store(quota, generation, written, locked_until, starts, ends, used)
    end

    function calendar.give_back(value, quota, units, at)
      local generation, _, locked_until, starts, ends, used = unpack_bytes(FORMAT, value)
      ends = true_end(quota, starts, ends)
      return store(quota, generation, at, locked_until, starts, ends, math.max(used - units, 0))
    end
  end
end
