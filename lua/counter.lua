-- What each kind of instruction does to a counter of any algorithm. The parameters from "value" on are what the
-- algorithm's "read" gave. The results end with the value and, only if it changed, its expiry.

local lock_until, pause, refund
if locks_or_refunds == 1 then
  function lock_until(instant, quota, value)
    local locked, unused_from = quota.algorithm.lock(value, quota, instant)
    return locked, math.max(unused_from, instant)
  end

  -- Every stored value begins with its generation.
  local function with_generation(value, generation)
    if type(value) == 'string' then return pack_bytes('<I4', generation) .. value:sub(5) end
    value.generation = generation
    return value
  end

  -- The latest end wins. The counter is stored even if nothing is used.
  function pause(quota, length, value, generation, _, locked_until, at)
    -- A pause is stored in the same field as a lockout. Void the earlier tickets, or cancelling one would
    -- lift the pause.
    if quota.lockout > 0 then value = with_generation(value, (generation + 1) % 2 ^ 32) end
    return lock_until(math.max(locked_until, at + length), quota, value)
  end

  -- The quota has a lockout only if the refund is to lift one.
  function refund(quota, units, ticket, value, generation, written, locked_until, at)
    local is_ours = ticket.generation == generation and ticket.at <= written
    if not is_ours then return value end
    local refunded, unused_from = quota.algorithm.give_back(value, quota, units, at, ticket)
    if quota.lockout > 0 then return lock_until(0, quota, refunded) end
    return refunded, math.max(unused_from, locked_until)
  end
end

-- Takes the units if the need fits, and otherwise starts a lockout. Whether it fits is the first
-- result, and is judged here unless an earlier verdict is given.
local function decide(quota, need, take, verdict, value, generation, _, locked_until, at, used, ...)
  if verdict == false or (not verdict and need > 0 and (used + need > quota.capacity or at < locked_until)) then
    if quota.lockout == 0 or at < locked_until then return false, value end
    return false, lock_until(at + quota.lockout, quota, value)
  end
  -- The ceiling is 0 for a bucket that never refills, since it could never repay a debt.
  if take == 0 or quota.ceiling == 0 then return true, value end
  -- A full counter drops the excess of this charge. Refunding an earlier charge would then free units that
  -- are still in use, so the earlier tickets are voided.
  if need == 0 and used + take > quota.ceiling then generation = (generation + 1) % 2 ^ 32 end

  local charged, unused_from = quota.algorithm.take(quota, take, generation, locked_until, at, ...)
  return true, charged, unused_from > locked_until and unused_from or locked_until
end

-- Decides "count" equal requests, with one charge for all that fit. The first result is the answer:
-- the value as it stood before, and how many fitted.
local decide_repeats
if has_repeats == 1 then
  function decide_repeats(quota, need, take, count, value, generation, written, locked_until, at, used, ...)
    local fitting = count
    if need > 0 and take > 0 then
      local spare = math.max(quota.capacity - used - need, 0)
      fitting = math.min(count, 1 + math.floor(spare / take))
    end
    local fits, changed, expires =
      decide(quota, need, take * fitting, nil, value, generation, written, locked_until, at, used, ...)
    if fits and fitting < count and quota.lockout > 0 then
      changed, expires = lock_until(at + quota.lockout, quota, changed)
    end
    return value .. pack_bytes('<H', fits and fitting or 0), changed, expires
  end
end
