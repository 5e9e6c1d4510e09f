-- Runs a batch of operations in order. Each key is read once before and written once after.
--
-- KEYS are the distinct counters. ARGV[1] is a header, the distinct quotas and then the steps, and
-- the reply is a header and then a verdict and a counter for each step. wire.rs and reply.rs
-- in src/backend/redis describe them.
local DEMAND, LAST_DEMAND, REFUND, RESET, REPEATED, PAUSE = 1, 2, 3, 4, 5, 6
local ALGORITHM_NAMES = { 'token_bucket', 'fixed_window', 'aligned_window', 'sliding_window', 'sliding_log' }

local names, request = KEYS, ARGV[1]
local expiry_margin, seed, quota_count, position
now, expiry_margin, seed, quota_count, position = decode('<ddI4H', request)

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
  quotas[index] = { algorithm = built[code], period = period, limit = limit, capacity = capacity,
    ceiling = ceiling, lockout = lockout, is_enforced = is_shadow == 0 }
end

-- By key number. MGET gives false for a key that is not a string, so a wrong type counts as missing.
local values = call('MGET', unpack(names))
-- Only the keys that are to be written have an expiry here.
local expiries = {}
local reply, reply_length = { '' }, 1

local function renew(algorithm)
  seed = (seed + 65537) % 2 ^ 32
  generation, written, locked_until = seed, now, 0
  algorithm.clear()
end

-- Returns the instant to judge at.
local function open(key, quota, algorithm)
  if not algorithm.open(values[key], quota, names[key]) then renew(algorithm) end
  return written > now and written or now
end

local function has_room(quota, algorithm, at, need)
  return need == 0 or (at >= locked_until and algorithm.is_within(quota, at, quota.capacity - need))
end

-- "admitted" is the verdict on the whole request. Returns whether anything changed.
local function apply(quota, algorithm, at, need, take, fits, admitted)
  if fits and admitted and take > 0 and quota.ceiling > 0 then
    if need == 0 and not algorithm.is_within(quota, at, quota.ceiling - take) then
      generation = (generation + 1) % 2 ^ 32
    end
    algorithm.take(quota, at, take)
    written = at
    return true
  elseif not fits and quota.lockout > 0 and at >= locked_until then
    locked_until = at + quota.lockout
    return true
  end
end

-- Keeps the open counter for later steps, and adds it to the reply.
local function close(key, quota, algorithm, has_changed, fits, need)
  local value, expires = algorithm.close(quota)
  values[key] = value
  if has_changed then expiries[key] = expires > locked_until and expires or locked_until end
  if algorithm.summary then
    value = algorithm.summary(quota, fits and 0 or need)
    if values[key].is_damaged then expiries[key] = 0 end
  end
  reply[reply_length + 1], reply[reply_length + 2] = fits and '\1' or '\0', value
  reply_length = reply_length + 2
end

-- The demands of one request wait here until its last has been judged.
local waiting, waiting_count, admitted = {}, 0, true

local request_bytes = #request
while position <= request_bytes do
  local step, key, quota, need, take
  step, key, quota, need, take, position = decode('<BHHdd', request, position)
  quota = quotas[quota]
  local algorithm = quota.algorithm
  local at = open(key, quota, algorithm)

  if step == LAST_DEMAND and waiting_count == 0 then
    local fits = has_room(quota, algorithm, at, need)
    close(key, quota, algorithm, apply(quota, algorithm, at, need, take, fits, true), fits, need)
  elseif step <= LAST_DEMAND then
    local fits = has_room(quota, algorithm, at, need)
    admitted = admitted and (fits or not quota.is_enforced)
    values[key] = algorithm.close(quota)
    waiting_count = waiting_count + 1
    waiting[waiting_count] = { key, quota, algorithm, need, take, fits }
    if step == LAST_DEMAND then
      for index = 1, waiting_count do
        key, quota, algorithm, need, take, fits = unpack(waiting[index])
        at = open(key, quota, algorithm)
        close(key, quota, algorithm, apply(quota, algorithm, at, need, take, fits, admitted), fits, need)
      end
      waiting_count, admitted = 0, true
    end
  elseif step == REPEATED then
    local count, fitted, has_changed = 0, 0, false
    count, position = decode('<H', request, position)
    local before = algorithm.close(quota)
    while fitted < count do
      local fits = has_room(quota, algorithm, at, need)
      has_changed = apply(quota, algorithm, at, need, take, fits, true) or has_changed
      if not fits then break end
      fitted = fitted + 1
    end
    close(key, quota, algorithm, has_changed, true)
    reply[reply_length] = before .. encode('<H', fitted)
  elseif step == REFUND then
    local charged_generation, charged_at, total_after_charge
    charged_generation, charged_at, total_after_charge, position = decode('<I4dd', request, position)
    local is_ours = charged_generation == generation and charged_at <= written
    if is_ours then
      algorithm.give_back(quota, at, take, charged_at, total_after_charge)
      written = at
    end
    close(key, quota, algorithm, is_ours, true)
  elseif step == PAUSE then
    locked_until = max(locked_until, at + take)
    close(key, quota, algorithm, true, true)
  elseif step == RESET then
    renew(algorithm)
    close(key, quota, algorithm, true, true)
  end
end

local has_written = false
for key = 1, #names do
  local expires = expiries[key]
  if expires then
    local name, value = names[key], values[key]
    -- Only a damaged value could reach the cap, past which Redis would refuse the expiry.
    if expires > 2 * EXACT then expires = 2 * EXACT end
    local micros = expires - now + expiry_margin
    local millis = digits((micros + -micros % 1000) / 1000)
    if expires <= now then
      call('UNLINK', name)
    elseif value.save then
      value.save(name, value, not has_written)
      call('PEXPIRE', name, millis)
    else
      call('PSETEX', name, millis, value)
    end
    has_written = true
  end
end

reply[1] = encode('<dB', now, has_written and 1 or 0)
return table.concat(reply)
