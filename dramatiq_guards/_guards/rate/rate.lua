-- The rate claim: every rule that shares one key. A rule is one rate (see Rule in claim.py). Its `margin` lengthens
-- its period, for the time that a request takes to arrive. The key's state has these fields:
--   counters  by rule: `time`, `amount` and whatever else its algorithm keeps; `ends`, when nothing will be used any
--             more; and the terms of the last start's rule, so that the counter can stand for it in `status`
--   totals    by rule, what all starts have cost. That tells how much has started since any one of them
--   tenant    the tenant of the last start
--
-- An algorithm is a module with the arithmetic of one kind of quota. Each function takes the key, the rule and its
-- counter, and then:
--   used()                   returns what counts now
--   room_at(wanted)          returns when so much more will fit. There may be no counter
--   charge(amount, warm_up)  sets `time`, `amount` and `ends`, and returns a receipt: any number that `refund` needs.
--                            An idle key's first start counts as `warm_up` later
--   refund(amount, receipt)  gives back what has not been forgotten yet
-- It must count a start for the margin too. Rules of one period share a counter's id, so a deploy can hand an
-- algorithm another's counter.
local request = require('request')
local states = require('states')

local now = request.now
local rate = {}

local function rule_in_force(key, rule)
  return request.has_overrides() and require('overrides').rule(key, rule) or rule
end

-- It may be given a counter in place of the rule, so `counter_to_charge` must copy each field that this reads.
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
      rate.algorithm_of(rule).refund(key, each, counter, amount, receipt)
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

return rate
