-- A counter in flight is a header, and then an entry for each process that holds units on it. Each
-- instruction brings its process's lease, which in_flight.rs describes, and that is merged with the entry.
local run_in_flight
if uses_in_flight == 1 then
  local HEADER, HEADER_BYTES = '<I4dd', 20
  -- The holder, the end of its lease, its epoch, the units taken and released, and whether it was reset.
  local ENTRY, ENTRY_BYTES = '<dddddB', 41
  local HEADER_AND_ENTRY, ANSWER = '<I4dddddddB', '<I4ddddd'
  -- Nobody reads the answer to a renewal.
  local BLANK_ANSWER = pack_bytes(ANSWER, 0, 0, 0, 0, 0, 0)

  -- The value, the time of its last write and the end of its lockout. One that is damaged reads as new.
  local function read_header(value)
    if #value % ENTRY_BYTES == HEADER_BYTES then
      local _, written, locked_until = unpack_bytes(HEADER, value)
      if has_sound_times(written, locked_until) then return value, written, locked_until end
    end
    return '', now, 0
  end

  local function is_live(ends, taken, released, at)
    return ends > at and ends <= EXACT and released >= 0 and released <= taken and taken <= EXACT
      and (taken - released) % 1 == 0
  end

  -- The live entries of the other holders, their units and their last end; then the holder's own state.
  local function read_entries(value, own_holder, at)
    local others, units, last_end = '', 0, 0
    local own_epoch, own_taken, own_released, own_reset = -1, 0, 0, 0
    for start = HEADER_BYTES + 1, #value, ENTRY_BYTES do
      local holder, ends, epoch, taken, released, was_reset = unpack_bytes(ENTRY, value, start)
      if is_live(ends, taken, released, at) then
        if holder ~= own_holder then
          others, units = others .. value:sub(start, start + ENTRY_BYTES - 1), units + taken - released
          if ends > last_end then last_end = ends end
        elseif epoch >= 0 and was_reset <= 1 then
          own_epoch, own_taken, own_released, own_reset = epoch, taken, released, was_reset
        end
      end
    end
    return others, units, last_end, own_epoch, own_taken, own_released, own_reset
  end

  -- The entries stay, marked, or each holder's next lease would bring its units back.
  local function reset(value, at)
    local entries, _, last_end = read_entries(value, nil, at)
    local marked = { pack_bytes(HEADER, 0, at, 0) }
    for start = 1, #entries, ENTRY_BYTES do
      local holder, ends, epoch = unpack_bytes(ENTRY, entries, start)
      marked[#marked + 1] = pack_bytes(ENTRY, holder, ends, epoch, 0, 0, 1)
    end
    return table.concat(marked), last_end
  end

  local function lock(value, instant, at)
    local entries, _, last_end = read_entries(value, nil, at)
    return pack_bytes(HEADER, 0, at, instant) .. entries, math.max(last_end, instant)
  end

  -- Gives whether the need fits, which is judged here unless there is a verdict; the answer; and, only if
  -- the counter changed, its value and expiry. The parameters from "holder" on are the lease.
  function run_in_flight(kind, quota, need, amount, verdict, stored, holder, length, epoch, taken, released)
    -- Most releases end a counter's only entry, and so the counter.
    if kind == RENEW and length == 0 and stored and #stored == HEADER_BYTES + ENTRY_BYTES then
      local _, _, lockout_end, only_holder, _, stored_epoch = unpack_bytes(HEADER_AND_ENTRY, stored)
      if only_holder == holder and stored_epoch <= epoch and lockout_end == 0 then return true, BLANK_ANSWER, '', 0 end
    end

    -- Most takes find no counter, and have nothing to read.
    local value, at, locked_until = '', now, 0
    local others, used, last_end, own_epoch, own_taken, own_released, was_reset = '', 0, 0, -1, 0, 0, 0
    if stored then
      value, at, locked_until = read_header(stored)
      if at < now then at = now end
      others, used, last_end, own_epoch, own_taken, own_released, was_reset = read_entries(value, holder, at)
    end

    if epoch > own_epoch then
      own_epoch, own_taken, own_released, was_reset = epoch, taken, released, 0
    elseif epoch == own_epoch and was_reset == 0 then
      if taken > own_taken then own_taken = taken end
      if released > own_released then own_released = released end
    end
    used = used + own_taken - own_released

    local fits, has_taken, changed, expires = verdict, 0, nil, nil
    if fits == nil then fits = need == 0 or (used + need <= quota.capacity and at >= locked_until) end
    if kind == RESET then
      used, locked_until, changed, expires = 0, 0, reset(value, at)
    elseif kind == PAUSE or (not fits and quota.lockout > 0 and at >= locked_until) then
      locked_until = math.max(locked_until, at + (kind == PAUSE and amount or quota.lockout))
      changed, expires = lock(value, locked_until, at)
    elseif kind == RENEW or (fits and amount > 0) then
      has_taken = amount > 0 and 1 or 0
      -- A later epoch has counted the units of every check that was under way when it began.
      if epoch == own_epoch then
        own_taken, used = own_taken + amount, used + amount
        if length > 0 then
          changed = pack_bytes(HEADER_AND_ENTRY, 0, at, locked_until,
            holder, at + length, epoch, own_taken, own_released, was_reset) .. others
          if at + length > last_end then last_end = at + length end
        else
          changed = pack_bytes(HEADER, 0, at, locked_until) .. others
        end
        expires = last_end > locked_until and last_end or locked_until
      end
    end
    if kind == RENEW then return fits, BLANK_ANSWER, changed, expires end
    if used > MAX_USED then used = MAX_USED end
    return fits, pack_bytes(ANSWER, 0, at, locked_until, used, has_taken, was_reset), changed, expires
  end
end
