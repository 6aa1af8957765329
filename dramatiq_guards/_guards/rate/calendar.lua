-- A quota that refills at the rule's `resets`, which are the last one and the next two by the worker's clock.
-- The counter's `amount` is what was used in the period of its `time`. Of that, `late` started within the margin
-- before the reset. Those requests may reach the service after it, so they count in the next period too.
local request = require('request')

local now = request.now
local EPSILON = 1e-9
local calendar = {}

-- When the period `ahead` of the present one begins. Beyond the rule's resets, periods are taken to be even.
local function start_of(rule, ahead)
  local resets, period = rule.resets, rule.period
  local index = now < resets[2] and 1 or 2
  if now < resets[1] then index = 1 + math.floor((now - resets[1]) / period) end
  if now >= resets[3] then index = 3 + math.floor((now - resets[3]) / period) end
  local nearest = math.max(1, math.min(index + ahead, 3))
  return resets[nearest] + (index + ahead - nearest) * period
end

function calendar.next_reset(rule)
  return start_of(rule, 1)
end

function calendar.used(_, rule, counter)
  local began, time = start_of(rule, 0), counter.time or now
  -- Only a counter that was a rolling window until now has `logged`.
  if time >= began then return counter.amount + (counter.logged or 0) end
  return time >= began - rule.margin and counter.late or 0
end

function calendar.room_at(key, rule, counter, wanted)
  local excess = (counter and calendar.used(key, rule, counter) or 0) + wanted - rule.count
  return excess > EPSILON and start_of(rule, math.max(1, math.ceil(excess / rule.count - EPSILON))) or now
end

function calendar.charge(key, rule, counter, amount)
  local reset = start_of(rule, 1)
  local late_from = reset - rule.margin
  counter.amount, counter.logged = calendar.used(key, rule, counter) + amount, nil
  counter.late = now >= late_from and ((counter.time or now) >= late_from and counter.late or 0) + amount or nil
  -- It is kept for a whole period, in case a deploy moves the reset or makes the window roll.
  counter.time, counter.ends = now, math.max(reset, now + rule.period) + rule.margin
  return now
end

-- What was charged in an earlier period gives no room in this one.
function calendar.refund(_, rule, counter, amount, receipt)
  if receipt < start_of(rule, 0) then return end
  counter.amount = math.max(0, counter.amount - amount)
  if counter.late and receipt >= start_of(rule, 1) - rule.margin then
    counter.late = math.max(0, counter.late - amount)
  end
end

return calendar
