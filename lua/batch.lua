-- Runs a batch of operations in order. Each key is read once before and written once after.
--
-- KEYS are the distinct counters. ARGV[1] is a header, the distinct quotas and then the steps, and
-- the reply is a header and then a verdict and a counter for each step. wire.rs and reply.rs
-- in src/backend/redis describe them.
local DEMAND, LAST_DEMAND, REFUND, RESET, REPEATED = 1, 2, 3, 4, 5
local ALGORITHM_NAMES = { 'token_bucket', 'fixed_window', 'aligned_window', 'sliding_window', 'sliding_log' }

local names, request = KEYS, ARGV[1]
local expiry_margin, generation, quota_count, position
now, expiry_margin, generation, quota_count, position = decode('<ddI4H', request)

if now < 0 then
  local time = redis.pcall('TIME')
  if time.err then return redis.error_reply('NOCLOCK ' .. time.err) end
  now = time[1] * 1000000 + time[2]
end

local quotas, built = {}, {}
for index = 1, quota_count do
  local code, period, limit, capacity, ceiling, lockout, is_shadow
  code, period, limit, capacity, ceiling, lockout, is_shadow, position = decode('<BdddddB', request, position)
  built[code] = built[code] or algorithms[ALGORITHM_NAMES[code]]()
  quotas[index] = { algorithm = built[code], summary = built[code].summary, period = period, limit = limit,
    capacity = capacity, ceiling = ceiling, lockout = lockout, is_enforced = is_shadow == 0 }
end

-- By key index. MGET gives false for a key that is not a string, so a wrong type counts as missing.
local values = call('MGET', unpack(names))
local counters, changed_under = {}, {}
local reply, reply_length = { '' }, 1

local function renew(key, quota)
  generation = (generation + 65537) % 2 ^ 32
  counters[key], values[key] = quota.algorithm.new(generation), false
  return counters[key]
end

local function report(key, quota, fits, need)
  local value = values[key]
  if quota.summary then
    value = quota.summary(counters[key], quota, fits and 0 or need)
    if counters[key].is_damaged then changed_under[key] = quota end
  elseif not value then
    value = quota.algorithm.value(counters[key])
    values[key] = value
  end
  reply[reply_length + 1], reply[reply_length + 2] = fits and '\1' or '\0', value
  reply_length = reply_length + 2
end

local function has_room(counter, quota, at, need)
  return need == 0
    or (at >= counter.locked_until and quota.algorithm.is_within(counter, quota, at, quota.capacity - need))
end

-- "admitted" is the verdict on the whole request.
local function apply(key, quota, at, need, take, fits, admitted)
  local counter = counters[key]
  if fits and admitted and take > 0 and quota.ceiling > 0 then
    if need == 0 and not quota.algorithm.is_within(counter, quota, at, quota.ceiling - take) then
      counter.generation = (counter.generation + 1) % 2 ^ 32
    end
    quota.algorithm.take(counter, quota, at, take)
    counter.written, values[key], changed_under[key] = at, false, quota
  elseif not fits and quota.lockout > 0 and at >= counter.locked_until then
    counter.locked_until, values[key], changed_under[key] = at + quota.lockout, false, quota
  end
end

-- The demands of one request wait here until its last has been judged.
local waiting, waiting_count, admitted = {}, 0, true

local request_bytes = #request
while position <= request_bytes do
  local step, key, quota, need, take
  step, key, quota, need, take, position = decode('<BHHdd', request, position)
  quota = quotas[quota]
  local counter = counters[key]
  if not counter then
    counter = quota.algorithm.load(names[key], values[key], quota) or renew(key, quota)
    counters[key] = counter
  end
  local at = counter.written
  if at < now then at = now end

  if step <= LAST_DEMAND then
    local fits = has_room(counter, quota, at, need)
    if not fits and quota.is_enforced then admitted = false end
    if step == DEMAND then
      waiting_count = waiting_count + 1
      waiting[waiting_count] = { key, quota, at, need, take, fits }
    else
      for index = 1, waiting_count do
        local key, quota, at, need, take, fits = unpack(waiting[index])
        apply(key, quota, at, need, take, fits, admitted)
        report(key, quota, fits, need)
      end
      apply(key, quota, at, need, take, fits, admitted)
      report(key, quota, fits, need)
      waiting_count, admitted = 0, true
    end
  elseif step == REPEATED then
    local count, fitted = 0, 0
    count, position = decode('<H', request, position)
    report(key, quota, true)
    while fitted < count do
      local fits = has_room(counter, quota, at, need)
      apply(key, quota, at, need, take, fits, fits)
      if not fits then break end
      fitted = fitted + 1
    end
    reply_length = reply_length + 1
    reply[reply_length] = encode('<H', fitted)
  elseif step == REFUND then
    local charged_generation, charged_at, total_after_charge
    charged_generation, charged_at, total_after_charge, position = decode('<I4dd', request, position)
    if charged_generation == counter.generation and charged_at <= counter.written then
      quota.algorithm.give_back(counter, quota, at, take, charged_at, total_after_charge)
      counter.written, values[key], changed_under[key] = at, false, quota
    end
    report(key, quota, true)
  elseif step == RESET then
    renew(key, quota)
    changed_under[key] = quota
    report(key, quota, true)
  end
end

local has_written = false
for key = 1, #names do
  local quota = changed_under[key]
  if quota then
    local name, counter, algorithm = names[key], counters[key], quota.algorithm
    local expires = algorithm.expires(counter, quota)
    if expires < counter.locked_until then expires = counter.locked_until end
    -- Only a damaged value could reach the cap, past which Redis would refuse the expiry.
    if expires > 2 * EXACT then expires = 2 * EXACT end
    local millis = digits(ceil((expires - now + expiry_margin) / 1000))
    if expires <= now or counter.is_damaged then
      call('UNLINK', name)
    elseif algorithm.save then
      algorithm.save(counter, name, not has_written)
      call('PEXPIRE', name, millis)
    else
      call('SET', name, values[key] or algorithm.value(counter), 'PX', millis)
    end
    has_written = true
  end
end

reply[1] = encode('<dB', now, has_written and 1 or 0)
return table.concat(reply)
