-- When a waiter should start, for operators. Those ahead of it are taken to cost what it does.
--
-- The line moves in phases, because a pause or an override may end before the waiter's turn comes. A phase has
-- one set of limits. It has `from` and `ends`, and the `last_start` that is foreseen before it.
local claims = require('claims')
local overrides = require('overrides')
local rate = require('rate')
local request = require('request')
local states = require('states')

local now, NEVER = request.now, request.NEVER
local forecast = {}

local function start_under_rule(key, rule, place, phase)
  if rule.cost > (rule.burst or rule.count) then return NEVER end
  local meter, wanted = rate.meter_of(rule), rule.cost * place
  local at = meter.room_at(key, rule, rate.counter_of(key, rule), wanted)
  if phase.from == now or rule.resets then return at end
  -- The counter does not know of a later phase. However much quota is free by then, a long line takes its time.
  local moves_at = math.max(phase.from, phase.last_start + rule.cost * rule.period / rule.count)
  return math.max(at, moves_at - now + meter.room_at(key, rule, nil, wanted))
end

-- As if the phase's limits held for ever.
local function start_in(phase, claim, place)
  local key, at = claim.key, phase.from
  if claim.kind == 'lock' then
    local hold_time, limit = states.of(key).hold_time or 0, overrides.limit(key, claim.limit, at)
    return hold_time > 0 and limit > 0 and at + place * hold_time / limit or NEVER
  end
  for _, rule in ipairs(claim.rules) do
    at = math.max(at, start_under_rule(key, overrides.rule(key, rule, phase.from), place, phase))
  end
  return at
end

-- When the next of the key's overrides ends.
local function next_change(key, from)
  local soonest = NEVER
  for _, record in ipairs(overrides.on(key)) do
    if record.ends and record.ends > from then soonest = math.min(soonest, record.ends) end
  end
  return soonest
end

-- How many start before the phase ends, given that it is fewer than `place`.
local function count_starts(phase, claim, place)
  local started, late = 0, place
  while late - started > 1 do
    local middle = math.floor((started + late) / 2)
    if start_in(phase, claim, middle) < phase.ends then started = middle else late = middle end
  end
  return started
end

-- For a rate or a lock claim. The first in line has place 1. Returns NEVER if it cannot be told.
function forecast.start_of(claim, place)
  local phase = {from = math.max(now, claims.paused_until(claim.key)), last_start = -NEVER}
  while phase.from < NEVER do
    phase.ends = next_change(claim.key, phase.from)
    local at = start_in(phase, claim, place)
    if at < phase.ends then return at end
    local started = count_starts(phase, claim, place)
    if started > 0 then phase.last_start = start_in(phase, claim, started) end
    place, phase.from = place - started, phase.ends
  end
  return NEVER
end

-- A time as a reply gives it.
function forecast.time_until(at)
  return at < NEVER and math.ceil(math.max(0, at - now)) or nil
end

return forecast
