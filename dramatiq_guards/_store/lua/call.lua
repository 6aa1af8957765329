-- Calling a waiter back. The store keeps the message until a dispatcher confirms that the broker
-- has it, so a dispatcher may die at any step.

-- How long a called message's quota is kept for it. Its place in a lock's line is kept for a lease.
local GRACE = min(2000, request.lease / 2)

local calls, early_calls = {}, {}

local function call(waiter, turn, lane, claims)
  move(waiter, 'called')
  waiter.call, waiter.turn = new_ticket(), turn
  if lane then waiter.awaited, lane.awaited = true, lane.awaited + 1 end
  for _, claim in ipairs(claims or {}) do reserve(waiter, claim) end
  set_timer('waiter:' .. waiter.id, turn + (lane and GRACE or request.lease))
  if waiter.lock then announce_lock(waiter.lock) end
  calls[#calls + 1], budget = waiter, budget - 1 - #waiter.message / BYTES_A_UNIT
end

-- Whether a turn at `at` is close enough to call now, and if not, when to look again. An early
-- message waits in a worker thread, so the dispatcher says how many it can spare.
local function may_call(at)
  if at <= now then return true end
  if at > now + request.lead then return false, at < NEVER and at - request.lead or NEVER end
  if #early_calls < (request.spare or 0) then
    early_calls[#early_calls + 1] = at - now
    return true
  end
  return false, at > now + 20 and floor((now + at) / 2) or at
end

-- The waiter, if `receipt` is from its latest call: it may have come and gone again since.
local function still_called(receipt)
  local waiter = waiters.get(receipt.id)
  return waiter and waiter.state == 'called' and waiter.call == receipt.call and waiter or nil
end

local function on_waiter_timer(waiter)
  if waiter.awaited then
    local lane = lanes.get(waiter.lane)
    lane.missing, lane.resume = lane.missing + 1, now + (lane.rest or GRACE)
    unreserve(waiters.put(waiter))
    set_timer('waiter:' .. waiter.id, now + request.lease - GRACE)
  elseif waiter.message then
    -- Its sleep or its deadline has ended, or its dispatcher never confirmed.
    call(waiter, now)
  else
    -- The broker has it, and it carries its ticket.
    forget(waiter)
  end
end

local function answer_with_calls(result)
  save_records()
  save_states()
  local reply, listed = {''}, {}
  for index, waiter in ipairs(calls) do
    listed[index] = {id = waiter.id, call = waiter.call, ticket = not waiter.timed and waiter.ticket or nil}
    reply[index + 1] = waiter.message
  end
  result.calls, result.early = listed, early_calls
  reply[1] = encode(result)
  return reply
end
