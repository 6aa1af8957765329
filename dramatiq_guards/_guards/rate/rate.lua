-- The rate claim: every rule that shares one key. A rule's counter has the fields:
--   time, amount, logged          what is used (see window.lua, bucket.lua and calendar.lua)
--   ends                          when nothing will be used any more
--   count, period, margin, burst  the rule of the last start, so that `status` can show it
--   resets                        the same, for a calendar quota
-- A algorithm is a module that does one kind of rule's arithmetic, with `used`, `room_at` and `charge`. Its `refund` is
-- chosen in rate.refund. A rule's `margin` lengthens its period, for the time that a request takes to arrive.
-- The state's `tenant` is the tenant of the last start. Its `totals` are what all starts have cost, by rule, which
-- tells how much has started since any one of them.
local request = require('request')
local states = require('states')

local now = request.now
local rate = {}

local function rule_in_force(key, rule)
  return request.has_overrides() and require('overrides').rule(key, rule) or rule
end

function rate.algorithm_of(rule)
  return rule.burst and require('bucket') or rule.resets and require('calendar') or require('window')
end

function rate.counter_of(key, rule)
  local counters = states.of(key).counters
  local counter = counters and counters[rule.id]
  return counter and counter.ends > now and counter or nil
end

-- The counter with this id, which is made if there is none.
function rate.counter_to_charge(key, rule, id)
  local state = states.edit(key)
  state.counters = state.counters or {}
  local counter = state.counters[id]
  if not counter or counter.ends <= now then counter = {amount = 0, ends = 0} end
  counter.count, counter.period, counter.margin, counter.burst = rule.count, rule.period, rule.margin, rule.burst
  state.counters[id], counter.resets, counter.is_overridden = counter, rule.resets, nil
  return counter
end

function rate.charge(key, rule, amount, warm_up)
  local in_force = rule_in_force(key, rule)
  if in_force.second_id then return require('overridden').charge(key, rule, in_force, amount, warm_up or 0) end
  return rate.algorithm_of(rule).charge(key, in_force, rate.counter_to_charge(key, rule, rule.id), amount, warm_up or 0)
end

function rate.refund(key, rule, amount, receipt)
  local in_force = rule_in_force(key, rule)
  for _, each in ipairs({in_force.second_id and rule or in_force, in_force.id ~= rule.id and in_force or nil}) do
    local counter = rate.counter_of(key, each)
    if counter then
      states.edit(key)
      local algorithm = (rule.burst or rule.resets) and rate.algorithm_of(rule) or require('window_log')
      algorithm.refund(key, each, counter, amount, receipt)
    end
  end
end

-- When there is room for the claim, after the costs that are `ahead` of it, by rule.
function rate.room_at(claim, ahead)
  local at, state = now, states.of(claim.key)
  for _, rule in ipairs(claim.rules) do
    local wanted = rule.cost + (ahead and ahead[rule.id] or 0)
    if state.observed then at = math.max(at, require('observed').room_at(state, rule.id, wanted)) end
    rule = rule_in_force(claim.key, rule)
    at = math.max(at, rate.algorithm_of(rule).room_at(claim.key, rule, rate.counter_of(claim.key, rule), wanted))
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

-- The grant gets a receipt for each rule, and then each rule's total.
function rate.take(claim, run, grant)
  local state, receipts = states.of(claim.key), {}
  local totals = state.totals or {}
  for index, rule in ipairs(claim.rules) do
    receipts[index] = rate.charge(claim.key, rule, rule.cost, run.warm_up)
    totals[rule.id] = (totals[rule.id] or 0) + rule.cost
    receipts[#claim.rules + index] = totals[rule.id]
  end
  grant.receipts = grant.receipts or {}
  grant.receipts[claim.key] = receipts
  state.tenant, state.totals = run.tenant, totals
end

-- The longest that a start can go on counting.
function rate.memory(claim)
  local memory = 0
  for _, rule in ipairs(claim.rules) do
    rule = rule_in_force(claim.key, rule)
    memory = math.max(memory, math.ceil(rule.period * (rule.burst or rule.count) / rule.count) + rule.margin)
  end
  return memory
end

-- The time that one message like this stands for.
function rate.spacing(claim)
  local spacing = 0
  for _, rule in ipairs(claim.rules) do
    rule = rule_in_force(claim.key, rule)
    spacing = math.max(spacing, rule.cost * rule.period / rule.count)
  end
  return spacing
end

return rate
