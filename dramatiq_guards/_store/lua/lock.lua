-- The lock claim. A holder is one execution's token with a lease; a circuit's probe is one too.
local lock = {}

-- How many holders there are, and when the first lease ends.
local function holders_of(state)
  local count, first_end = 0, NEVER
  if state.holders then
    for _, holder in pairs(state.holders) do
      if holder.ends > now then count, first_end = count + 1, min(first_end, holder.ends) end
    end
  end
  return count, first_end
end

local function holder_of(key, token)
  local holders = state_of(key).holders
  local holder = holders and holders[token]
  return holder and holder.ends > now and holder or nil
end

local function hold(key, token, since, longest)
  local state, cap = edit_state(key), longest and since + longest
  state.holders = state.holders or {}
  state.holders[token] = {since = since, cap = cap, ends = min(now + request.lease, cap or NEVER)}
end

-- How many messages in a lock's line come before this ticket.
local function rank_in(key, ticket)
  return crowded and redis_call('ZCOUNT', prefix .. 'line:' .. key, '-inf', ticket - 1) or 0
end

function lock.ready_at(claim, state, place)
  local holders, first_end = holders_of(state)
  return holders + rank_in(claim.key, place.ticket) < claim.limit and now or first_end
end

function lock.take(claim)
  hold(claim.key, request.token, now, claim.expire_after)
  state_of(claim.key).limit = claim.limit
end
