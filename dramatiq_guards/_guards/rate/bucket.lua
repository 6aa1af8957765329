-- A leaky bucket that holds the counter's `amount`, and leaks from its `time` on.
local request = require('request')

local now = request.now
local EPSILON = 1e-9
local bucket = {}

function bucket.used(_, rule, counter)
  local leaked = math.max(0, now - (counter.time or now)) * rule.count / rule.period
  return math.max(0, counter.amount - leaked)
end

function bucket.room_at(_, rule, counter, wanted)
  local excess = (counter and counter.amount or 0) + wanted - rule.burst
  if excess <= EPSILON then return now end
  return math.max(now, math.ceil((counter and counter.time or now) + excess * rule.period / rule.count - EPSILON))
end

local function fill_to(rule, counter, amount, leak_from)
  counter.amount, counter.time = amount, math.max(counter.time or now, leak_from)
  counter.ends = counter.time + amount * rule.period / rule.count
end

-- The receipt is when the bucket would be empty.
function bucket.charge(key, rule, counter, amount, warm_up)
  -- The service's bucket starts to leak when the first request reaches it, a little after now.
  local lag = counter.ends <= now + rule.margin and rule.margin or 0
  if not counter.time then
    lag = lag + math.floor(math.min(warm_up, rule.burst * rule.period / rule.count / 10))
  end
  fill_to(rule, counter, bucket.used(key, rule, counter) + amount, now + lag)
  return counter.ends
end

-- What has already leaked cannot come back: the level may now be other messages' starts.
function bucket.refund(key, rule, counter, amount, receipt)
  local left = math.max(0, receipt - now) * rule.count / rule.period
  fill_to(rule, counter, math.max(0, bucket.used(key, rule, counter) - math.min(amount, left)), now)
end

return bucket
