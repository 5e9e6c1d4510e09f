-- Between instructions, both the value and the state are a log from log_list.lua. A table cannot be a
-- reply, so this algorithm has one more operation, "summarize".
if uses_sliding_log == 1 then
  local entry, edit_from = log_list.entry, log_list.edit_from

  -- The units in this entry and all later ones.
  local function units_from(log, index)
    if index >= log.length then return 0 end
    local _, total_before = entry(log, index)
    return (log.total - total_before) % EXACT
  end

  local function is_at_or_after(log, index, instant)
    return entry(log, index) >= instant
  end

  local function leaves_at_most(log, index, units)
    return units_from(log, index + 1) <= units
  end

  -- The first index from "low" on that passes the test, or the length. It is usually near "low", so
  -- the strides double from there before they halve.
  local function search(log, low, test, bound)
    local high, stride = log.length, 1
    while low < high do
      local index = math.min(low + stride - 1, math.floor((low + high) / 2))
      if test(log, index, bound) then high = index else low, stride = index + 1, stride * 2 end
    end
    return low
  end

  -- The stored log without its expired entries, or nothing if it is missing or damaged.
  local function load_live(key, period)
    local log = log_list.load(key)
    if not log then return end
    local oldest_live = math.max(now, log.written) - period + 1
    log.first = log.newest < oldest_live and log.length or search(log, 0, is_at_or_after, oldest_live)
    if units_from(log, log.first) <= MAX_USED and not log.is_damaged then return log end
  end

  local function store(log, period)
    return log, log.length > log.first and log.newest + period or 0
  end

  local function read(value, quota, key, new_generation)
    -- To MGET a list is missing, and a string is no log.
    local log = type(value) == 'table' and value
      or not value and load_live(key, quota.period)
      or log_list.new(key, new_generation, now, 0, 0, 0, 0)
    local at, used = math.max(now, log.written), units_from(log, log.first)
    return log, log.generation, log.written, log.locked_until, at, used, log, used
  end

  local function take(quota, units, generation, _, at, log, used)
    log.generation, log.written = generation, at
    units = math.min(units, MAX_USED - used)
    if units <= 0 then return store(log, quota.period) end

    local live_entries = log.length - log.first
    if live_entries == 0 or (log.newest < at and live_entries < quota.limit) then
      log.instants[log.length], log.totals_before[log.length] = at, log.total
      log.length = log.length + 1
    elseif log.newest < at then
      -- The log is full. Moving its newest entry up to now can only delay an admission.
      edit_from(log, log.length - 1)
      log.instants[log.length - 1] = at
    end
    log.total, log.newest = (log.total + units) % EXACT, at
    return store(log, quota.period)
  end

  -- The units in use and the newest instant. Then the instant of the last entry that must expire
  -- before "need" fits, and the units that would be left then.
  local function summarize(log, quota, need)
    local used, room = units_from(log, log.first), quota.capacity - need
    local blocking, left = 0, used
    if room >= 0 and used > room then
      local index = search(log, log.first, leaves_at_most, room)
      blocking, left = entry(log, index), math.min(units_from(log, index + 1), used)
    end
    return pack_bytes('<I4dddddd', log.generation, log.written, log.locked_until, used, log.newest, blocking, left)
  end

  sliding_log = { read = read, take = take, summarize = summarize }

  if locks_or_refunds == 1 then
    -- A refund rewrites every entry after its own, so it gives nothing from behind more than these.
    local MAX_REFUND_DEPTH = 3000

    function sliding_log.lock(log, quota, locked_until)
      log.locked_until = locked_until
      return store(log, quota.period)
    end

    local function find_entry(log, instant)
      local last = log.length - 1
      local deepest = math.max(log.first, last - MAX_REFUND_DEPTH)
      local index = search(log, instant == log.newest and math.max(last, deepest) or deepest, is_at_or_after, instant)
      if index <= last and entry(log, index) == instant then return index end
    end

    function sliding_log.give_back(log, quota, units, at, ticket)
      log.written = at
      local index = find_entry(log, ticket.at)
      if not index then return store(log, quota.period) end

      edit_from(log, index)
      local held = units_from(log, index) - units_from(log, index + 1)
      units = math.min(units, held)
      local entries_removed = units == held and 1 or 0
      local instants, totals_before = log.instants, log.totals_before
      for later = index + 1, log.length - 1 do
        instants[later - entries_removed] = instants[later]
        totals_before[later - entries_removed] = (totals_before[later] - units) % EXACT
      end
      log.total, log.length = (log.total - units) % EXACT, log.length - entries_removed
      log.newest = log.length > log.first and entry(log, log.length - 1) or 0
      return store(log, quota.period)
    end
  end
end
