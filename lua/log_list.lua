-- A sliding log as Redis holds it: a list of entries, oldest first, and then one trailer. An entry is
-- an instant and the running total before it, which wraps at EXACT.
--
-- A list may be far too long to read whole, so the script works on a table, a "log", which has the
-- trailer's fields and fetches entries as they are asked for. Entries are numbered as in the list:
--
--   0 to first - 1           have expired, and are trimmed when the log is saved
--   first to unchanged - 1   stay in Redis as they are
--   unchanged to length - 1  are written when the log is saved
local log_list
if uses_sliding_log == 1 then
  local ENTRY, TRAILER = '<dd', '<I4dddd'
  local call = redis.call

  local function is_whole(number, at_most)
    return number >= 0 and number <= at_most and number % 1 == 0
  end

  -- A damaged entry reads as an empty one, so that the instruction can finish.
  local function remember(log, index, element)
    local ENTRY_BYTES = 16
    local instant, total_before
    if element and #element == ENTRY_BYTES then instant, total_before = unpack_bytes(ENTRY, element) end
    if not (instant and is_whole(instant, log.newest) and is_whole(total_before, EXACT - 1)) then
      log.is_damaged, instant, total_before = true, log.newest, log.total
    end
    log.instants[index], log.totals_before[index] = instant, total_before
  end

  -- An entry's instant, and the running total before it.
  local function entry(log, index)
    if not log.instants[index] then remember(log, index, call('LINDEX', log.key, digits(index))) end
    return log.instants[index], log.totals_before[index]
  end

  -- Fetches the entries from this one on, so that they can be changed.
  local function edit_from(log, index)
    if index >= log.unchanged then return end
    local elements = call('LRANGE', log.key, digits(index), digits(log.unchanged - 1))
    for offset, element in ipairs(elements) do remember(log, index + offset - 1, element) end
    log.unchanged = index
  end

  local function new(key, generation, written, locked_until, total, newest, length)
    return { key = key, generation = generation, written = written, locked_until = locked_until,
      total = total, newest = newest, first = 0, unchanged = length, length = length,
      length_in_redis = length, instants = {}, totals_before = {} }
  end

  -- Nothing, if the key is missing or has no sound trailer.
  local function load(key)
    local TRAILER_BYTES = 36
    local trailer = redis.pcall('LINDEX', key, '-1')
    if type(trailer) == 'table' and not trailer.err:find('WRONGTYPE') then error(trailer) end
    if type(trailer) ~= 'string' or #trailer ~= TRAILER_BYTES then return end
    local generation, written, locked_until, total, newest = unpack_bytes(TRAILER, trailer)
    if has_sound_times(written, locked_until) and is_whole(total, EXACT - 1) and is_whole(newest, written) then
      return new(key, generation, written, locked_until, total, newest, call('LLEN', key) - 1)
    end
  end

  local function push(key, elements, from)
    -- Well under the 8,000 values at which unpack fails.
    local AT_ONCE = 1000
    for start = from, #elements, AT_ONCE do
      call('RPUSH', key, unpack(elements, start, math.min(start + AT_ONCE - 1, #elements)))
    end
  end

  -- Both ways add before they trim. A list that became empty would be deleted, and while its slot
  -- is migrating a deleted key cannot be written again. Redis also checks maxmemory only at a
  -- script's first write, and not if that one frees memory.
  local function save(log)
    local key, elements = log.key, {}
    for index = math.max(log.unchanged, log.first), log.length - 1 do
      elements[#elements + 1] = pack_bytes(ENTRY, log.instants[index], log.totals_before[index])
    end
    elements[#elements + 1] = pack_bytes(TRAILER, log.generation, log.written, log.locked_until, log.total, log.newest)

    if log.first < log.unchanged then
      call('LSET', key, digits(log.unchanged), elements[1])
      if log.first > 0 or log.unchanged < log.length_in_redis then
        call('LTRIM', key, digits(log.first), digits(log.unchanged))
      end
      push(key, elements, 2)
    elseif log.length_in_redis == 0 and call('EXISTS', key) == 0 then
      push(key, elements, 1)
    else
      local is_a_list = log.length_in_redis > 0 or type(redis.pcall('LLEN', key)) == 'number'
      if not is_a_list then call('UNLINK', key) end
      push(key, elements, 1)
      call('LTRIM', key, '-' .. digits(#elements), '-1')
    end
  end

  log_list = { new = new, load = load, entry = entry, edit_from = edit_from, save = save }
end
