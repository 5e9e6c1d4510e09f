-- A list of entries, oldest first, and then one trailer. An entry holds an instant and the running
-- total before it, which wraps at EXACT.
--
-- Entries are read only as a search needs them. Those at "first" to "stored - 1" are live and stay
-- as they are in Redis. Those from "stored" to "length - 1" are written when the batch ends.
function algorithms.sliding_log()
  local ENTRY, ENTRY_BYTES = '<dd', 16
  local TRAILER, TRAILER_BYTES = '<I4dddd', 36
  local SUMMARY = '<I4dddddd'
  -- Well under the 8,000 values at which unpack fails.
  local PUSHED_AT_ONCE = 1000
  local log = {}

  local function remember(counter, index, element)
    local instant, before
    if element and #element == ENTRY_BYTES then instant, before = decode(ENTRY, element) end
    if not (instant and is_whole(instant, counter.newest) and is_whole(before, EXACT - 1)) then
      counter.is_damaged, instant, before = true, counter.newest, counter.total
    end
    counter.instants[index], counter.befores[index] = instant, before
  end

  local function instant_of(counter, index)
    if not counter.instants[index] then
      remember(counter, index, call('LINDEX', counter.key, digits(index)))
    end
    return counter.instants[index]
  end

  local function units_from(counter, index)
    if index >= counter.length then return 0 end
    instant_of(counter, index)
    return (counter.total - counter.befores[index]) % EXACT
  end

  -- The first live index that passes, or the length. The answer is usually near the head, where a
  -- list is quickest to read, so the steps grow from there before they halve.
  local function search(counter, passes)
    local low, high, step = counter.first, counter.length, 1
    while low < high do
      local index = min(low + step - 1, floor((low + high) / 2))
      if passes(index) then high = index else low, step = index + 1, step * 2 end
    end
    return low
  end

  local function drop_expired(counter, quota, at)
    local oldest_live = at - quota.period + 1
    if counter.newest < oldest_live then counter.first = counter.length end
    counter.first = search(counter, function(i) return instant_of(counter, i) >= oldest_live end)
  end

  -- Takes over the entries from index on, so that they can be changed.
  local function reopen(counter, index)
    if index >= counter.stored then return end
    local elements = call('LRANGE', counter.key, digits(index), digits(counter.stored - 1))
    for offset, element in ipairs(elements) do remember(counter, index + offset - 1, element) end
    counter.stored = index
  end

  function log.new(generation)
    return { generation = generation, written = now, locked_until = 0, total = 0, newest = 0,
      first = 0, stored = 0, length = 0, instants = {}, befores = {} }
  end

  function log.load(key, _, quota)
    local trailer = redis.pcall('LINDEX', key, '-1')
    if type(trailer) == 'table' and not trailer.err:find('WRONGTYPE') then error(trailer) end
    if type(trailer) ~= 'string' or #trailer ~= TRAILER_BYTES then return nil end
    local generation, written, locked_until, total, newest = decode(TRAILER, trailer)
    if not (are_times(written, locked_until) and is_whole(total, EXACT - 1) and is_whole(newest, written)) then
      return nil
    end

    local length = call('LLEN', key) - 1
    local counter = { generation = generation, written = written, locked_until = locked_until,
      total = total, newest = newest, first = 0, stored = length, length = length,
      instants = {}, befores = {}, key = key, trailer = trailer }
    drop_expired(counter, quota, max(now, written))
    if units_from(counter, counter.first) <= MAX_USED and not counter.is_damaged then return counter end
  end

  function log.is_within(counter, _, _, most)
    return units_from(counter, counter.first) <= most
  end

  function log.take(counter, quota, at, units)
    units = min(units, MAX_USED - units_from(counter, counter.first))
    if units <= 0 then return end
    local live = counter.length - counter.first
    if live == 0 or (counter.newest < at and live < quota.limit) then
      counter.instants[counter.length], counter.befores[counter.length] = at, counter.total
      counter.length = counter.length + 1
    elseif counter.newest < at then
      reopen(counter, counter.length - 1)
      counter.instants[counter.length - 1] = at
    end
    counter.total, counter.newest = (counter.total + units) % EXACT, at
  end

  function log.give_back(counter, _, _, units, charged_at)
    local last = counter.length - 1
    local index = charged_at == counter.newest and max(last, counter.first)
      or search(counter, function(i) return instant_of(counter, i) >= charged_at end)
    if index > last or instant_of(counter, index) ~= charged_at then return end

    reopen(counter, index)
    local held = units_from(counter, index) - units_from(counter, index + 1)
    units = min(units, held)
    local shift = units == held and 1 or 0
    for later = index + 1, last do
      counter.instants[later - shift] = counter.instants[later]
      counter.befores[later - shift] = (counter.befores[later] - units) % EXACT
    end
    counter.total, counter.length = (counter.total - units) % EXACT, counter.length - shift
    counter.newest = counter.length > counter.first and instant_of(counter, counter.length - 1) or 0
  end

  function log.expires(counter, quota)
    return counter.length > counter.first and counter.newest + quota.period or 0
  end

  -- The reply: the units in use and the newest instant, then the instant of the last entry that
  -- must expire before "need" fits, and the units that would be left then.
  function log.summary(counter, quota, need)
    local used, room = units_from(counter, counter.first), quota.capacity - need
    local blocking, left = 0, used
    if room >= 0 and used > room then
      local index = search(counter, function(i) return units_from(counter, i + 1) <= room end)
      blocking, left = instant_of(counter, index), min(units_from(counter, index + 1), used)
    end
    return encode(SUMMARY, counter.generation, counter.written, counter.locked_until,
      used, counter.newest, blocking, left)
  end

  function log.save(counter, key, is_first_write)
    -- Redis checks maxmemory only at a script's first write, and not if that one frees memory.
    if counter.trailer and is_first_write then call('LSET', key, '-1', counter.trailer) end
    if counter.first < counter.stored then
      call('LTRIM', key, digits(counter.first), digits(counter.stored - 1))
    elseif counter.trailer or call('EXISTS', key) == 1 then
      call('UNLINK', key)
    end

    local elements = {}
    for index = max(counter.stored, counter.first), counter.length - 1 do
      elements[#elements + 1] = encode(ENTRY, counter.instants[index], counter.befores[index])
    end
    elements[#elements + 1] = encode(TRAILER, counter.generation, counter.written,
      counter.locked_until, counter.total, counter.newest)
    for from = 1, #elements, PUSHED_AT_ONCE do
      call('RPUSH', key, unpack(elements, from, min(from + PUSHED_AT_ONCE - 1, #elements)))
    end
  end

  return log
end
