-- A leaky bucket that holds `amount` and leaks from `time` on.
local bucket = {}

function bucket.used(_, rule, counter)
  local leaked = max(0, now - (counter.time or now)) * rule.count / rule.period
  return max(0, counter.amount - leaked)
end

function bucket.room_at(_, rule, counter, wanted, slack)
  local excess = (counter and counter.amount or 0) + wanted - rule.burst
  if excess <= EPSILON then return now end
  local at = (counter and counter.time or now) + excess * rule.period / rule.count
  local late = max(0, wanted - rule.burst) / rule.count * slack
  return max(now, math.ceil(at + late - EPSILON))
end

local function fill_to(rule, counter, amount, leak_from)
  counter.amount, counter.time = amount, max(counter.time or now, leak_from)
  counter.ends = counter.time + amount * rule.period / rule.count
end

-- Returns the receipt that `refund` needs: when the bucket would be empty.
function bucket.charge(key, rule, counter, amount, warm_up)
  -- The service's bucket starts to leak when the first request reaches it, a little after now.
  local lag = counter.ends <= now + rule.margin and rule.margin or 0
  if not counter.time then lag = lag + floor(min(warm_up, rule.burst * rule.period / rule.count / 10)) end
  fill_to(rule, counter, bucket.used(key, rule, counter) + amount, now + lag)
  return counter.ends
end
