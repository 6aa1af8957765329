-- Counts a circuit's successes and failures, which open and close it. circuit.lua lists the state's fields.
--
-- For operators, the state's field `opening` says since when and why a circuit is open:
--   since         when it opened. A failed probe does not change that
--   actor, error  the last failure
--   actors        all that have failed on it since, as a set
-- For each of those actors, the sorted set `openings` has an entry that sorts by actor and then by `since`.
local circuit = require('circuit')
local request = require('request')
local states = require('states')

local now = request.now
-- The ids of its counters.
local EXCEPTIONS, RUNS = 'exceptions', 'runs'
local circuit_counts = {RUNS = RUNS}

-- Keeps the state small. So many different messages leave no doubt, whatever the threshold.
local MOST_CULPRITS = 500
-- Each run of a restart has a lease in the state, so a restart ends at this size.
local MOST_AT_ONCE = 128

-- How many the counter holds of the last decay.
function circuit_counts.counted(key, id)
  local counter = require('rate').counter_of(key, {id = id})
  return counter and require('window').used(key, {id = id, period = counter.period, margin = 0}, counter)
end

local function add_one(claim, id)
  require('rate').charge(claim.key, {id = id, count = claim.threshold, period = claim.decay, margin = 0}, 1)
end

local function clear_counters(key, state)
  for id in pairs(state.counters or {}) do redis.call('DEL', states.log_of(key, id)) end
  state.counters = nil
end

local function entry_of(actor, since, key)
  return string.format('%s\n%014.0f', actor, since) .. key
end

local function note_opening(key, state, actor, error)
  local opening = state.opening or {since = now, actors = {}}
  state.opening, opening.actor, opening.error, opening.actors[actor] = opening, actor, error, true
  redis.call('ZADD', request.prefix .. 'openings', 0, entry_of(actor, opening.since, key))
end

function circuit_counts.forget_opening(key, state)
  for actor in pairs(state.opening.actors) do
    redis.call('ZREM', request.prefix .. 'openings', entry_of(actor, state.opening.since, key))
  end
  state.opening = nil
end

local function close(claim, result)
  local state = states.shorten(claim.key)
  redis.call('ZREM', request.shared_prefix .. 'open', claim.key)
  state.open_until, state.open_for, state.culprits, state.doubtful = nil, nil, nil, nil
  state.at_once, state.remembered = 2, now + claim.decay
  result.closed = claim.key
end

-- Each success makes room for one more, so the number doubles with each round of runs.
local function widen_restart(claim, has_line)
  local state = states.shorten(claim.key)
  if has_line and state.at_once < MOST_AT_ONCE then
    state.at_once, state.remembered = state.at_once + 1, now + claim.decay
  else
    state.at_once, state.remembered, state.holders, state.overflow = nil, nil, nil, nil
  end
end

local function count_success(claim, result, has_line, was_leased)
  local state = states.of(claim.key)
  if state.open_until then return close(claim, result) end
  if was_leased and circuit.restart_limit(state) then widen_restart(claim, has_line) end
  if claim.share then
    add_one(claim, RUNS)
  elseif state.counters then
    clear_counters(claim.key, states.shorten(claim.key))
    state.culprits = nil
  end
end

-- Returns whether as many different messages as the threshold are behind the count.
local function blame(claim, state, message_id)
  local culprits, enough = state.culprits or {}, math.min(claim.threshold, MOST_CULPRITS)
  culprits[string.sub(redis.sha1hex(message_id), 1, 8)] = now
  local count, oldest = 0, nil
  for culprit, failed_at in pairs(culprits) do
    if state.open_until or failed_at + claim.decay > now then
      count, oldest = count + 1, oldest and culprits[oldest] <= failed_at and oldest or culprit
    else
      culprits[culprit] = nil
    end
  end
  if count > enough then culprits[oldest] = nil end
  state.culprits = culprits
  return count >= enough
end

local function has_failed_enough(claim)
  local exceptions = circuit_counts.counted(claim.key, EXCEPTIONS)
  if exceptions < claim.threshold then return false end
  return not claim.share or exceptions / circuit_counts.counted(claim.key, RUNS) >= claim.share - 1e-9
end

local function time_to_next_probe(claim, state)
  if not claim.probe_after then return claim.decay end
  if not (state.open_until and state.open_for) then return math.min(claim.probe_after, claim.decay) end
  -- A probe that went early says nothing of how long the outage is.
  return math.min(state.open_for * (state.open_until <= now and 2 or 1), claim.decay)
end

local function count_failure(claim, ending, result)
  local state = states.edit(claim.key)
  add_one(claim, EXCEPTIONS)
  if claim.share then add_one(claim, RUNS) end
  local is_certain = blame(claim, state, ending.message_id)
  if not (state.open_until or has_failed_enough(claim)) then return end
  clear_counters(claim.key, state)
  -- The runs of a restart must not be taken for probes.
  if not state.open_until then state.at_once, state.holders, state.overflow = nil, nil, nil end
  state.open_for = time_to_next_probe(claim, state)
  state.open_until, state.doubtful = now + state.open_for, not is_certain or nil
  -- With nobody waiting to probe it, an open circuit is forgotten like any idle state.
  state.remembered = state.open_until + math.max(claim.decay, request.lease)
  result.opened, result.open_for = claim.key, state.open_for
  if ending.actor then note_opening(claim.key, state, ending.actor, ending.error) end
end

function circuit_counts.finish(claim, ending, result, has_line)
  local state = states.of(claim.key)
  local was_leased = (state.holders or state.overflow) and require('holders').remove(claim.key, ending.token)
  -- Only a probe speaks for an open circuit: other messages started before it opened.
  if state.open_until and not ending.probe then return end
  if ending.ended_as == 'success' then count_success(claim, result, has_line, was_leased) end
  if ending.ended_as == 'failure' then count_failure(claim, ending, result) end
end

return circuit_counts
