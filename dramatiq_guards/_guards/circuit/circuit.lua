-- The circuit claim. It adds these fields to the state:
--   open_until  when the next probe may start. While it is set, only a probe's success closes the circuit
--   open_for    how long it last opened for
--   culprits    when each of the latest messages that are behind the count failed
--   doubtful    whether fewer messages than the threshold opened it, so that they may be at fault themselves
--   at_once     how many may run at once while it restarts, which lasts until `remembered`
local request = require('request')
local states = require('states')

local now = request.now
local circuit = {}

-- Nothing, unless the circuit is restarting.
function circuit.restart_limit(state)
  return state.at_once and (state.remembered or 0) > now and state.at_once or nil
end

function circuit.ready_at(claim, state)
  if not (state.open_until or circuit.restart_limit(state)) then return now end
  local running, first_end = require('holders').count(state)
  if not state.open_until then return running < state.at_once and now or math.min(first_end, state.remembered) end
  if running > 0 then return first_end end
  return state.doubtful and not claim.failed and now or math.max(state.open_until, now)
end

function circuit.take(claim, run, grant)
  local state = states.of(claim.key)
  -- A run that does not end is replaced after a decay.
  if state.open_until or circuit.restart_limit(state) then
    require('holders').add(claim.key, run, claim.decay, grant)
  end
  if state.open_until then
    state.remembered = math.max(state.remembered or 0, now + claim.decay + request.lease)
    grant.probe = true
  end
  grant.counts_success = (state.counters or claim.share) and true
end

return circuit
