-- A list of entries, oldest first, and then one trailer. An entry holds an instant and the running
-- total before it, which wraps at EXACT.
--
-- Entries are read only as a search needs them. Those at "first" to "stored - 1" are live and stay
-- as they are in Redis. Those from "stored" to "length - 1" are written when the batch ends.
--
-- A log is too large to be a string between steps, so its value is a table. It therefore has two
-- more operations: "summary" makes its reply, and "save", which the value carries, writes it.
function algorithms.sliding_log()
  local ENTRY, ENTRY_BYTES = '<dd', 16
  local TRAILER, TRAILER_BYTES = '<I4dddd', 36
  local SUMMARY = '<I4dddddd'
  -- Well under the 8,000 values at which unpack fails.
  local PUSHED_AT_ONCE = 1000
  local open
  local log = {}

  local function remember(index, element)
    local instant, before
    if element and #element == ENTRY_BYTES then instant, before = decode(ENTRY, element) end
    if not (instant and is_whole(instant, open.newest) and is_whole(before, EXACT - 1)) then
      open.is_damaged, instant, before = true, open.newest, open.total
    end
    open.instants[index], open.befores[index] = instant, before
  end

  local function instant_of(index)
    if not open.instants[index] then remember(index, call('LINDEX', open.key, digits(index))) end
    return open.instants[index]
  end

  local function units_from(index)
    if index >= open.length then return 0 end
    instant_of(index)
    return (open.total - open.befores[index]) % EXACT
  end

  -- The first live index that passes, or the length. The answer is usually near the head, where a
  -- list is quickest to read, so the steps grow from there before they halve.
  local function search(passes)
    local low, high, step = open.first, open.length, 1
    while low < high do
      local index = min(low + step - 1, floor((low + high) / 2))
      if passes(index) then high = index else low, step = index + 1, step * 2 end
    end
    return low
  end

  local function drop_expired(quota, at)
    local oldest_live = at - quota.period + 1
    if open.newest < oldest_live then open.first = open.length end
    open.first = search(function(index) return instant_of(index) >= oldest_live end)
  end

  -- Takes over the entries from index on, so that they can be changed.
  local function take_over(index)
    if index >= open.stored then return end
    local elements = call('LRANGE', open.key, digits(index), digits(open.stored - 1))
    for offset, element in ipairs(elements) do remember(index + offset - 1, element) end
    open.stored = index
  end

  function log.open(value, quota, key)
    if type(value) == 'table' then
      open, generation, written, locked_until = value, value.generation, value.written, value.locked_until
      return true
    end
    local trailer = redis.pcall('LINDEX', key, '-1')
    if type(trailer) == 'table' and not trailer.err:find('WRONGTYPE') then error(trailer) end
    if type(trailer) ~= 'string' or #trailer ~= TRAILER_BYTES then return false end
    local total, newest
    generation, written, locked_until, total, newest = decode(TRAILER, trailer)
    if not is_sound(total, EXACT - 1, newest, written) then return false end

    local length = call('LLEN', key) - 1
    open = { generation = generation, written = written, locked_until = locked_until,
      total = total, newest = newest, first = 0, stored = length, length = length,
      instants = {}, befores = {}, key = key, trailer = trailer, save = log.save }
    drop_expired(quota, max(now, written))
    return units_from(open.first) <= MAX_USED and not open.is_damaged
  end

  function log.clear()
    open = { total = 0, newest = 0, first = 0, stored = 0, length = 0,
      instants = {}, befores = {}, save = log.save }
  end

  function log.is_within(_, _, most)
    return units_from(open.first) <= most
  end

  function log.take(quota, at, units)
    units = min(units, MAX_USED - units_from(open.first))
    if units <= 0 then return end
    local live = open.length - open.first
    if live == 0 or (open.newest < at and live < quota.limit) then
      open.instants[open.length], open.befores[open.length] = at, open.total
      open.length = open.length + 1
    elseif open.newest < at then
      take_over(open.length - 1)
      open.instants[open.length - 1] = at
    end
    open.total, open.newest = (open.total + units) % EXACT, at
  end

  function log.give_back(_, _, units, charged_at)
    local last = open.length - 1
    local index = charged_at == open.newest and max(last, open.first)
      or search(function(index) return instant_of(index) >= charged_at end)
    if index > last or instant_of(index) ~= charged_at then return end

    take_over(index)
    local held = units_from(index) - units_from(index + 1)
    units = min(units, held)
    local shift = units == held and 1 or 0
    for later = index + 1, last do
      open.instants[later - shift] = open.instants[later]
      open.befores[later - shift] = (open.befores[later] - units) % EXACT
    end
    open.total, open.length = (open.total - units) % EXACT, open.length - shift
    open.newest = open.length > open.first and instant_of(open.length - 1) or 0
  end

  function log.close(quota)
    open.generation, open.written, open.locked_until = generation, written, locked_until
    return open, open.length > open.first and open.newest + quota.period or 0
  end

  -- The reply: the units in use and the newest instant, then the instant of the last entry that
  -- must expire before "need" fits, and the units that would be left then.
  function log.summary(quota, need)
    local used, room = units_from(open.first), quota.capacity - need
    local blocking, left = 0, used
    if room >= 0 and used > room then
      local index = search(function(index) return units_from(index + 1) <= room end)
      blocking, left = instant_of(index), min(units_from(index + 1), used)
    end
    return encode(SUMMARY, generation, written, locked_until, used, open.newest, blocking, left)
  end

  function log.save(key, value, is_first_write)
    -- Redis checks maxmemory only at a script's first write, and not if that one frees memory.
    if value.trailer and is_first_write then call('LSET', key, '-1', value.trailer) end
    if value.first < value.stored then
      call('LTRIM', key, digits(value.first), digits(value.stored - 1))
    elseif value.trailer or call('EXISTS', key) == 1 then
      call('UNLINK', key)
    end

    local elements = {}
    for index = max(value.stored, value.first), value.length - 1 do
      elements[#elements + 1] = encode(ENTRY, value.instants[index], value.befores[index])
    end
    elements[#elements + 1] = encode(TRAILER, value.generation, value.written,
      value.locked_until, value.total, value.newest)
    for from = 1, #elements, PUSHED_AT_ONCE do
      call('RPUSH', key, unpack(elements, from, min(from + PUSHED_AT_ONCE - 1, #elements)))
    end
  end

  return log
end
