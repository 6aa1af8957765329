-- Admission: start the message, tell it to wait a moment in its thread, put it in line, or refuse.

local function place_at(claim, waiter, ticket)
  local place = {ticket = ticket, share = 1, books = request.books}
  local reserved = state_of(claim.key).reserved
  if waiter and waiter.state == 'called' and waiter.reserved and waiter.reserved[claim.key] then
    place.share, place.invited = 0, true
  elseif request.books and reserved and ticket < NEVER then
    place.share, place.returned = min(1, booked_before(claim.key, ticket) / reserved.count), true
  end
  return place
end

-- What keeps the message from starting: the lock first, then the claim that is ready last.
local function blocks_for(waiter, ticket)
  local blocks, lane = {}, crowded and lanes.get(lane_id)
  local _, lane_ticket = entry_at('lane:' .. lane_id, 0)
  for _, claim in ipairs(request.claims) do
    local place = place_at(claim, waiter, ticket)
    local at, queued = ready_at(claim, place), false
    if crowded and claim.kind ~= 'lock' and not place.invited then
      queued = is_queued(claim.key, ticket, lane_id)
        or (lane_ticket and lane.at == claim.key and lane_ticket < ticket)
    end
    if at > now or queued then
      local block = {claim = claim, at = at, queued = queued, order = claim.kind == 'lock' and 2 * NEVER or at}
      table.insert(blocks, blocks[1] and blocks[1].order >= block.order and #blocks + 1 or 1, block)
    end
  end
  return blocks
end

-- For a message that came back a little early: how long to sleep, or to listen for the lock.
local function short_wait(waiter, blocks)
  local sleep, listens = nil, nil
  for _, block in ipairs(blocks) do
    local claim, state, at = block.claim, state_of(block.claim.key), block.at
    if block.queued or not claim.waits then return nil end
    if claim.key == waiter.lock and (state.paused or 0) <= now then
      at, listens = lock_turn(state, rank_in(claim.key, waiter.ticket)) or NEVER, claim.key
    else
      at = max(at, waiter.state == 'called' and waiter.turn or at)
      sleep = max(sleep or 0, at - now)
    end
    if at > now + request.patience then return nil end
  end
  if sleep then return {verdict = 'sleep', delay = sleep} end
  local state = edit_state(listens)
  state.listeners = state.listeners or {}
  state.listeners[waiter.id] = waiter.ticket
  return {verdict = 'listen'}
end

local function wait_or_refuse(waiter, blocks, ticket)
  local result, accepted = {verdict = 'refused', now = now, blocked = {}}, request.wait_for
  for index, block in ipairs(blocks) do
    result.blocked[index] = block.claim.key
    if not (accepted and accepted[block.claim.key]) then accepted = nil end
  end
  if not accepted then return result end

  if waiter then
    -- It was called too early for the lock. Make no more guesses until a holder finishes.
    if waiter.state == 'called' and blocks[1].claim.kind == 'lock' then
      edit_state(blocks[1].claim.key).hold_time = nil
    end
    forget(waiter)
  end
  waiter = new_waiter(request.id, request.actor, ticket)
  join_lock_line(waiter)
  result.verdict, result.ticket = 'waiting', waiter.ticket
  result.delay = (request.books and book or join)(waiter, blocks)
  return result
end

local function admit()
  local waiter = crowded and waiters.get(request.id) or nil
  if waiter and (waiter.timed or waiter.state == 'purged') then
    local purged = waiter.state == 'purged'
    forget(waiter)
    if purged then return {verdict = 'purged'} end
    waiter = nil
  end
  local ticket = waiter and waiter.ticket or request.ticket
  if crowded and ticket then note_return(waiter) end
  if past_deadline() then
    if waiter then forget(waiter) end
    return {verdict = 'expired', now = now}
  end

  -- An actor that was told to retry later goes back to the place that it started from.
  ticket = ticket or request.started and ticket_at(request.started)
  local blocks = blocks_for(waiter, ticket or NEVER)
  if #blocks > 0 then
    return waiter and request.patience and short_wait(waiter, blocks) or wait_or_refuse(waiter, blocks, ticket)
  end
  if request.started then return {verdict = 'refused', now = now} end
  local result = start()
  if waiter then forget(waiter) end
  result.ticket, result.waited = ticket, ticket and waited_since(ticket)
  return result
end

return answer_once(function()
  local result = admit()
  save_records()
  return result
end)
