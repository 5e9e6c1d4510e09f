-- Runs the program's instructions in order. Each key is read once before them, and written once after.
--
-- KEYS are the distinct counters. wire.rs describes the program, and reply.rs the reply.
local FITS, DENIED = '\1', '\0'
local ALIGNED_WINDOW = 3
local LEASE, LEASE_BYTES = '<ddddd', 40
-- No algorithm can read this, so each makes a new counter of it.
local ERASED = ''
-- More than a counter's generation can grow in one call, so that a reset voids this call's tickets too.
local GENERATION_STRIDE = 65537

-- Stores the values that have an expiry, and says whether there were any.
local function write_changes(values, expiries, margin, save_log)
  local call, keys, has_written, ended = redis.call, KEYS, false, nil
  for number = 1, #keys do
    local expires = expiries[number]
    if expires then
      local key, value = keys[number], values[number]
      -- Only a damaged value could come near the expiry that Redis would refuse.
      if expires > 2 ^ 53 then expires = 2 ^ 53 end
      if expires <= now then
        ended = ended or {}
        ended[#ended + 1] = key
      else
        local millis = digits(ceil((expires - now + margin) / 1000))
        if save_log and type(value) == 'table' then
          save_log(value)
          call('PEXPIRE', key, millis)
        else
          call('PSETEX', key, millis, value)
        end
      end
      has_written = true
    end
  end
  if ended then call('UNLINK', unpack(ended)) end
  return has_written
end

local position, quotas = after_header, {}
for number = 1, quota_count do
  local code, period, limit, capacity, ceiling, lockout, from_limit, before
  code, period, limit, capacity, ceiling, lockout, from_limit, before, position =
    unpack_bytes('<Bddddddd', program, position)
  quotas[number] = {
    -- A quota in flight has none.
    algorithm = select(code, token_bucket, fixed_window, fixed_window, sliding_window, sliding_log, nil, calendar),
    is_aligned = code == ALIGNED_WINDOW,
    period = period, limit = limit, capacity = capacity, ceiling = ceiling, lockout = lockout,
    -- What a larger quota admitted is dropped as the counter is read. src/limit/plans.rs says when.
    forgives = from_limit + before > 0 and { from_limit = from_limit > 0 and from_limit or math.huge, before = before },
  }
end
if read_windows then
  position = read_windows(quotas, position)
  -- Nothing has been done yet, so the caller can send it all again, with the windows around this time.
  if not position then return redis.error_reply('WRONGTIME ' .. digits(now)) end
end

-- Both are by key number. MGET gives false for a key that is not a string.
local keys = KEYS
local values, expiries = redis.call('MGET', unpack(keys)), {}
-- The first place is for the header, and the others spare a lone decision from growing the table.
local reply, reply_length = { '', '', '' }, 1
-- Checks that stand or fall together come as a JUDGE for each, and then an APPLY for each.
local verdicts, is_admitted
local new_generation = random_generation

while position <= #program do
  local kind, first_key, last_key, quota_number, need, amount, after_instruction =
    unpack_bytes('<BHHHdd', program, position)
  position = after_instruction
  local quota = quotas[quota_number]
  local algorithm = quota.algorithm
  local read, summarize = algorithm and algorithm.read, algorithm and algorithm.summarize
  local may_be_usual = kind == DECIDE and need > 0 and need == amount and algorithm and algorithm == token_bucket
    and not (quota.forgives and quota.forgives.before > 0)

  for number = first_key, last_key do
    local key, value = keys[number], values[number]
    local fits, charged, expires, answer = true, nil, nil, nil
    if may_be_usual then
      charged, expires = take_as_usual(value, now, quota.period, quota.limit, quota.capacity, amount, new_generation)
    end

    if charged then
      value = charged
    elseif not algorithm then
      local verdict, changed
      if kind == APPLY then verdict, amount = table.remove(verdicts, 1), is_admitted and amount or 0 end
      local only_judges = kind == JUDGE or kind == JUDGE_IN_SHADOW
      if only_judges then amount = 0 end
      fits, answer, changed, expires =
        run_in_flight(kind, quota, need, amount, verdict, value, unpack_bytes(LEASE, program, position))
      position = position + LEASE_BYTES
      if only_judges then
        if not verdicts or #verdicts == 0 then verdicts, is_admitted = {}, true end
        is_admitted = is_admitted and (fits or kind == JUDGE_IN_SHADOW)
        table.insert(verdicts, fits)
        break
      end
      value = changed or value
    elseif kind == DECIDE then
      fits, value, expires = decide(quota, need, amount, nil, read(value, quota, key, new_generation))
    elseif kind == JUDGE or kind == JUDGE_IN_SHADOW then
      if not verdicts or #verdicts == 0 then verdicts, is_admitted = {}, true end
      fits, value = decide(quota, need, 0, nil, read(value, quota, key, new_generation))
      if not quota.forgives then values[number] = value end
      is_admitted = is_admitted and (fits or kind == JUDGE_IN_SHADOW)
      table.insert(verdicts, fits)
      break -- Its APPLY does the rest.
    elseif kind == APPLY then
      local verdict, take = table.remove(verdicts, 1), is_admitted and amount or 0
      fits, value, expires = decide(quota, need, take, verdict, read(value, quota, key, new_generation))
    elseif kind == REPEAT then
      local count
      count, position = unpack_bytes('<H', program, position)
      answer, value, expires = decide_repeats(quota, need, amount, count, read(value, quota, key, new_generation))
    elseif kind == REFUND then
      local ticket = {}
      ticket.generation, ticket.at, ticket.total, position = unpack_bytes('<I4dd', program, position)
      value, expires = refund(quota, amount, ticket, read(value, quota, key, new_generation))
    elseif kind == RESET then
      new_generation = (new_generation + GENERATION_STRIDE) % 2 ^ 32
      value, expires = read(ERASED, quota, key, new_generation), 0
    elseif kind == PAUSE then
      value, expires = pause(quota, amount, read(value, quota, key, new_generation))
    end

    if summarize then
      answer = summarize(value, quota, fits and 0 or need)
      if value.is_damaged then expires = 0 end
    end
    -- What was forgiven is kept only with a change. Otherwise a later charge in this call would store it.
    if expires or not quota.forgives then values[number] = value end
    if expires then expiries[number] = expires end
    reply[reply_length + 1] = fits and FITS or DENIED
    reply_length = reply_length + 2
    reply[reply_length] = answer or value
  end
end

local has_written = write_changes(values, expiries, expiry_margin, log_list and log_list.save)
reply[1] = pack_bytes('<dB', now, has_written and 1 or 0)
return table.concat(reply)
