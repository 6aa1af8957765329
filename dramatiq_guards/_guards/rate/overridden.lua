-- A rule under an operator's override (see overrides.lua).
--
-- A counter forgets at its rule's pace. So an override that changes that pace has a second counter, which starts from
-- what the first one shows. The first goes on counting, and has `is_overridden`. It holds again when the override ends.
local rate = require('rate')
local request = require('request')
local states = require('states')

local now = request.now
local SECOND_COUNTER = '/set'
local overridden = {}

local function applies(change, key, rule)
  if change.period and rule.resets then return false end
  if not change.id then return rule.period == change.old_period end
  -- The messages whose `by` gave nothing count as one more tenant.
  key = string.gsub(key, '^([^:]*:[^:]*)~none$', '%1:')
  return rule.id == change.id and change.start == (change.open_ended and string.sub(key, 1, #change.start) or key)
end

-- The rule as the first of these records changes it at a time. Its id is that of the counter which has its past.
function overridden.rule(records, key, rule, at)
  for _, record in ipairs(records) do
    for _, change in ipairs(record.changes) do
      if applies(change, key, rule) and (record.ends or request.NEVER) > at then
        local new = {count = change.count, period = change.period, margin = change.margin}
        if change.period or rule.burst then
          local first = rate.counter_of(key, rule)
          new.second_id = rule.id .. SECOND_COUNTER
          if not first or first.is_overridden then new.id = new.second_id end
        end
        return setmetatable(new, {__index = rule})
      end
    end
  end
  return rule
end

-- Charges both counters. `new` is the rule as it is in force.
function overridden.charge(key, rule, new, amount, warm_up)
  local algorithm, first = rate.algorithm_of(rule), rate.counter_of(key, rule)
  if new.id ~= new.second_id then
    local ends = rule.burst and first.ends or first.time + new.period + new.margin
    local used = algorithm.used(key, new, first)
    -- A window's past is dated by its last start, which is the safe side.
    local time = rule.burst and math.max(first.time, now) or first.time
    states.of(key).counters[new.second_id], new.id = {amount = used, time = time, ends = ends}, new.second_id
  end
  local receipt = algorithm.charge(key, new, rate.counter_to_charge(key, rule, new.id), amount, warm_up)
  first = rate.counter_to_charge(key, rule, rule.id)
  first.is_overridden = true
  -- A bucket does not fill beyond its brim, or a higher limit would leave a debt.
  if rule.burst then amount = math.min(amount, math.max(0, rule.burst - algorithm.used(key, rule, first))) end
  return math.min(receipt, algorithm.charge(key, rule, first, amount, warm_up))
end

-- For operators: the rule that a counter stands for, if it is the counter that is in force for that rule.
function overridden.rule_of(key, id, counter)
  local rule = setmetatable({id = string.match(id, '^[^/]*')}, {__index = counter})
  return require('overrides').rule(key, rule).id == id and rule or nil
end

return overridden
