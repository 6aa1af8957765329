-- A lock's line. Only its front enters a lane, which keeps one key's messages in order.

local LOOKAHEAD = 4

-- When the waiter at `rank` should get the lock, if recent holders tell.
local function lock_turn(state, rank)
  local holders = holders_of(state)
  local wanted = rank - (state.limit - holders)
  if not state.hold_time or wanted >= LOOKAHEAD then return nil end
  local ends = {}
  for _, holder in pairs(state.holders or {}) do
    if holder.ends > now then ends[#ends + 1] = holder.since + state.hold_time end
  end
  table.sort(ends)
  if ends[1] and ends[1] + request.lead < now then return nil end
  local first = ends[wanted % state.limit + 1] or now + state.hold_time
  return max(now + 10, first + floor(wanted / state.limit) * state.hold_time)
end

-- `promoted` is the last ticket that was let into its lane.
local function serve_lock(key)
  local state = edit_state(key)
  if not state.promoted then return end
  if (state.paused or 0) > now then return wake('key:' .. key, state.paused) end
  local holders, first_end = holders_of(state)
  local rank = max(0, rank_in(key, state.promoted) - 1)
  local previous
  while true do
    local id, ticket = entry_at('line:' .. key, rank)
    if not id then return end
    if budget <= 0 then return wake('key:' .. key, now) end
    local waiter = waiters.get(id)
    if waiter.state == 'behind' then
      if holders + rank >= state.limit then
        local turn = request.lead > 0 and (rank == 0 or previous == 'called') and lock_turn(state, rank)
        local may, again = may_call(turn or NEVER)
        if not may then return wake('key:' .. key, min(again, first_end)) end
      end
      enter_lane(waiter)
    end
    if ticket > state.promoted then state.promoted, budget = ticket, budget - 1 end
    previous, rank = waiter.state, rank + 1
  end
end
