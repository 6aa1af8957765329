-- Joining a line with the message, which the store then holds.

-- The time that one message stands for, in its claim's line.
local function spacing_of(claim)
  if claim.kind == 'lock' then return (state_of(claim.key).hold_time or 0) / claim.limit end
  local spacing = 0
  for _, rule in ipairs(claim.rules or {}) do
    spacing = max(spacing, rule.cost * rule.period / rule.count)
  end
  return spacing
end

local function claims_for_lane()
  local claims, name = {}, {request.actor, request.queue}
  for _, claim in ipairs(request.claims) do
    if claim.kind ~= 'lock' and claim.waits then
      claims[#claims + 1], name[#name + 1] = claim, claim.key
      for _, rule in ipairs(claim.rules or {}) do name[#name + 1] = rule.id end
    end
  end
  -- Counts are left out of the name, so a retuned limit keeps its lane.
  return claims, string.sub(redis.sha1hex(table.concat(name, '\n')), 1, 16)
end

local lane_claims, lane_id = claims_for_lane()

-- Each message that passes tells its lane the limits that the running code has.
local function update_lane(lane)
  local sizes = {}
  each_rule(lane_claims, function(rule, index)
    sizes[index] = rule.count .. '/' .. rule.period .. '/' .. (rule.burst or '')
  end)
  sizes = table.concat(sizes, ' ')
  if lane.scouting or (lane.sizes and lane.sizes ~= sizes) then wake('lane:' .. lane.id, now) end
  lane.claims, lane.sizes, lane.stamp = decode(encode(lane_claims)), sizes, request.stamp
  lane.outdated, lane.scouting = nil, nil
  return lanes.put(lane)
end

-- A message that returns shows that its queue moves, and whether its lane is still the right one.
local function note_return(waiter)
  if waiter and waiter.lane and waiter.lane ~= lane_id then
    local old = lanes.put(lanes.get(waiter.lane))
    old.outdated, old.scouting, old.missing = true, nil, 0
    wake('lane:' .. old.id, now)
  end
  local lane = lanes.get(lane_id)
  if lane then
    if lane.stalled then wake('lane:' .. lane.id, now) end
    lane.missing, lane.rest = 0, nil
    update_lane(lane)
  end
end

local function join_lock_line(waiter)
  for _, claim in ipairs(request.claims) do
    if claim.kind == 'lock' and claim.waits then
      waiter.lock, edit_state(claim.key).limit = claim.key, claim.limit
      redis_call('ZADD', prefix .. 'line:' .. claim.key, waiter.ticket, waiter.id)
    end
  end
end

-- Returns the expected wait, if it is known.
local function join(waiter, blocks)
  local lane = update_lane(lanes.get(lane_id) or {
    id = lane_id, actor = request.actor, at = lane_claims[1] and lane_claims[1].key,
    lines = {}, waiters = 0, awaited = 0, missing = 0, moves = 0,
  })
  lane.waiters = lane.waiters + 1
  waiter.lane, waiter.message, waiter.actor = lane_id, ARGV[2], nil
  local costs = {}
  each_rule(lane_claims, function(rule, index)
    costs[index] = rule.cost
    if rule.cost ~= 1 then waiter.costs = costs end
  end)
  if request.deadline then set_timer('waiter:' .. waiter.id, request.deadline) end

  local block = blocks[1]
  local spacing = spacing_of(block.claim)
  if block.claim.key == waiter.lock then
    local state, rank = state_of(waiter.lock), rank_in(waiter.lock, waiter.ticket)
    state.promoted = min(state.promoted or NEVER, waiter.ticket - 1)
    move(waiter, 'behind')
    if rank < state.limit + LOOKAHEAD then wake_line(waiter.lock) end
    return spacing > 0 and (rank + 1) * spacing or nil
  end
  enter_lane(waiter)
  local rank = redis_call('ZRANK', prefix .. 'lane:' .. lane_id, waiter.id)
  return block.at < NEVER and block.at - now + rank * spacing or nil
end
