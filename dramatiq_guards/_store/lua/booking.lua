-- Waiting in the broker. The store keeps only the order, and guesses when each turn will come.
-- A request that `books` gives the longest hop in that field.

local function booked_before(key, ticket)
  return redis_call('ZCOUNT', prefix .. 'booked:' .. key, '-inf', ticket - 1)
end

-- With no better knowledge, what has run for a long time will run for a while yet.
local function guess_remaining(state)
  local longest = 0
  for _, holder in pairs(state.holders or {}) do longest = max(longest, now - holder.since) end
  return min(max(longest / 4, 30), 2000)
end

local function lock_booking(waiter, claim, state)
  local rank, spacing = rank_in(claim.key, waiter.ticket), 0
  for _, other in ipairs(request.claims) do
    if other.kind == 'rate' then spacing = max(spacing, spacing_of(other)) end
  end
  local guess = guess_remaining(state)
  -- Nobody may pass a message that is booked too late, and one slow holder says little about the
  -- next. So a long wait is approached in halves, and in steps that at most double the time waited.
  local pace = min(state.hold_time or guess, 2 * (state.last_hold or NEVER))
  local wait = (floor(rank / claim.limit) + 1) * max(pace, 30)
  if wait > 4000 then wait = min(wait / 2, max(waited_since(waiter.ticket), 5000)) end
  if rank == 0 then return now + min(wait, guess) end
  local previous = waiters.get((entry_at('line:' .. claim.key, rank - 1)))
  return max(now + wait, (previous.turn or now) + min(max(spacing, 1), 1000))
end

local function booking_for(waiter, block)
  local claim, state = block.claim, state_of(block.claim.key)
  local rank = booked_before(claim.key, waiter.ticket)
  local spacing = max(spacing_of(claim), 5)
  if (state.paused or 0) > now then
    return (state.paused < NEVER and state.paused or now + 2000) + rank * min(spacing, 1000)
  elseif claim.kind == 'lock' then
    return lock_booking(waiter, claim, state)
  elseif claim.kind == 'circuit' then
    return max(state.open_until or now, now + guess_remaining(state)) + rank * spacing
  end
  return max(block.at, now + 10)
end

-- Returns the time until the message should come back. It reserves quota only on the key that it
-- waits for longest, and none while it waits for a lock.
local function book(waiter, blocks)
  local turn, slowest = now, nil
  for _, block in ipairs(blocks) do
    local at = booking_for(waiter, block)
    if at > turn then turn, slowest = at, block.claim end
  end
  if blocks[1].claim.kind == 'lock' then slowest = blocks[1].claim end
  local delay = math.ceil(max(min(turn, now + request.books, request.deadline or NEVER) - now, 0))
  waiter.turn = turn
  move(waiter, 'booked', slowest.key)
  reserve(waiter, slowest)
  set_timer('waiter:' .. waiter.id, now + delay + request.lease)
  return delay
end
