-- The rate claim: every rule that shares one key. A rule's counter has the fields:
--   time, amount, logged          what is used (see window.lua, bucket.lua and calendar.lua)
--   ends                          when nothing will be used any more
--   count, period, margin, burst  the rule of the last start, so that `status` can show it
--   resets                        the same, for a calendar quota
-- The state's `tenant` is the tenant of the last start.
local overrides = require('overrides')
local request = require('request')
local states = require('states')

local now = request.now
local rate = {}

function rate.meter_of(rule)
  return rule.burst and require('bucket') or rule.resets and require('calendar') or require('window')
end

function rate.counter_of(key, rule)
  local counters = states.of(key).counters
  local counter = counters and counters[rule.id]
  return counter and counter.ends > now and counter or nil
end

function rate.charge(key, rule, amount, warm_up)
  local state = states.edit(key)
  local counter = rate.counter_of(key, rule) or {amount = 0, ends = 0}
  state.counters = state.counters or {}
  state.counters[rule.id] = counter
  counter.count, counter.period, counter.margin, counter.burst = rule.count, rule.period, rule.margin, rule.burst
  counter.resets = rule.resets
  return rate.meter_of(rule).charge(key, overrides.rule(key, rule), counter, amount, warm_up or 0)
end

function rate.refund(key, rule, amount, receipt)
  local counter = rate.counter_of(key, rule)
  if counter then
    states.edit(key)
    rate.meter_of(rule).refund(key, overrides.rule(key, rule), counter, amount, receipt)
  end
end

-- When there is room for the claim, after the costs that are `ahead` of it, by rule.
function rate.room_at(claim, ahead)
  local at = now
  for _, rule in ipairs(claim.rules) do
    local wanted = rule.cost + (ahead and ahead[rule.id] or 0)
    rule = overrides.rule(claim.key, rule)
    at = math.max(at, rate.meter_of(rule).room_at(claim.key, rule, rate.counter_of(claim.key, rule), wanted))
  end
  return at
end

-- A message comes after the callers that wait, unless their reservations lapse first.
function rate.ready_at(claim, state)
  local at = rate.room_at(claim)
  if not state.has_callers then return at end
  local reserved, lapses_at = require('callers').reserved(claim.key)
  return reserved and math.max(at, math.min(rate.room_at(claim, reserved), lapses_at)) or at
end

function rate.take(claim, starter, grant)
  local receipts = {}
  for index, rule in ipairs(claim.rules) do
    receipts[index] = rate.charge(claim.key, rule, rule.cost, starter.warm_up)
  end
  grant.receipts = grant.receipts or {}
  grant.receipts[claim.key] = receipts
  states.of(claim.key).tenant = starter.tenant
end

function rate.undo(claim, _, grant)
  for index, rule in ipairs(claim.rules) do
    rate.refund(claim.key, rule, rule.cost, grant.receipts[claim.key][index])
  end
end

-- The longest that a start can go on counting.
function rate.memory(claim)
  local memory = 0
  for _, rule in ipairs(claim.rules) do
    rule = overrides.rule(claim.key, rule)
    memory = math.max(memory, math.ceil(rule.period * (rule.burst or rule.count) / rule.count) + rule.margin)
  end
  return memory
end

-- The time that one message like this stands for.
function rate.spacing(claim)
  local spacing = 0
  for _, rule in ipairs(claim.rules) do
    rule = overrides.rule(claim.key, rule)
    spacing = math.max(spacing, rule.cost * rule.period / rule.count)
  end
  return spacing
end

return rate
