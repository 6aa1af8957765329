-- The circuit claim. Once `open_until` is set, only a probe's success closes the circuit.
local circuit = {}

function circuit.ready_at(_, state, place)
  if not state.open_until then return now end
  -- The oldest message probes. If its delay queue is slow, any that has waited may.
  local overdue = place.returned and now > state.open_until + 2000
  if state.reserved and place.share > 0 and not overdue then return NEVER end
  local probes, probe_end = holders_of(state)
  return max(state.open_until, probes > 0 and probe_end or now)
end

function circuit.take(claim, _, result)
  local state = state_of(claim.key)
  if state.open_until then
    hold(claim.key, request.token, now)
    state.remembered = now + max(claim.decay, request.lease)
    result.probe = true
  end
  result.failing = state.counters and true
end

local kinds = {rate = rate, lock = lock, circuit = circuit}

-- When a claim could be taken by a message in `place`:
--   ticket    its age
--   share     the part of the key's reservations that comes before it, from 0 to 1
--   books     whether it waits in the broker, and `returned`, whether it already has
local function ready_at(claim, place)
  local state = state_of(claim.key)
  return max(kinds[claim.kind].ready_at(claim, state, place), state.paused or 0)
end
