-- A waiter's life. Its `state` says where it is:
--   behind  in a lock's line, not yet near the front
--   lane    in its lane
--   called  on its way through the broker
--   asleep  released for a fixed time
--   booked  in the broker's delay queue
--   purged  booked, and to be dropped when it returns
-- Whatever the state, it stays in its lock's line until it starts.

local function new_waiter(id, actor, ticket)
  crowded = true
  count_up('actors', actor, 1)
  return waiters.put({id = id, actor = actor, ticket = ticket or new_ticket()})
end

-- A reservation keeps newcomers off quota without spending it.
local function reserve(waiter, claim)
  local state, costs = edit_state(claim.key), {}
  state.reserved = state.reserved or {count = 0, quota = {}}
  state.reserved.count = state.reserved.count + 1
  for _, rule in ipairs(claim.rules or {}) do
    local quota = state.reserved.quota[rule.id] or {sum = 0, largest = 0}
    state.reserved.quota[rule.id] = {sum = quota.sum + rule.cost, largest = max(quota.largest, rule.cost)}
    costs[rule.id] = rule.cost
  end
  waiter.reserved = waiter.reserved or {}
  waiter.reserved[claim.key] = costs
end

local function unreserve(waiter)
  for key, costs in pairs(waiter.reserved or {}) do
    local state = edit_state(key)
    if state.reserved and state.reserved.count > 1 then
      state.reserved.count = state.reserved.count - 1
      for id, cost in pairs(costs) do
        local quota = state.reserved.quota[id]
        if quota then quota.sum = max(0, quota.sum - cost) end
      end
    else
      state.reserved = nil
    end
    wake_line(key)
  end
  if waiter.awaited then
    local lane = lanes.put(lanes.get(waiter.lane))
    lane.awaited = lane.awaited - 1
    if lane.stalled then wake('lane:' .. lane.id, now) end
  end
  waiter.reserved, waiter.awaited = nil, nil
end

-- The key that a waiter is counted under, for operators.
local function key_waited_on(waiter)
  if waiter.state == 'lane' then return lanes.get(waiter.lane).at or waiter.lock end
  return waiter.state == 'behind' and waiter.lock or waiter.at
end

local function move(waiter, state, at)
  unreserve(waiter)
  count_up('counts', key_waited_on(waiter), -1)
  if waiter.state == 'lane' then redis_call('ZREM', prefix .. 'lane:' .. waiter.lane, waiter.id) end
  if waiter.state == 'booked' then redis_call('ZREM', prefix .. 'booked:' .. waiter.at, waiter.id) end
  waiter.state, waiter.at = state, at
  if state == 'lane' then redis_call('ZADD', prefix .. 'lane:' .. waiter.lane, waiter.ticket, waiter.id) end
  if state == 'booked' then redis_call('ZADD', prefix .. 'booked:' .. at, waiter.ticket, waiter.id) end
  count_up('counts', key_waited_on(waiter), 1)
  waiters.put(waiter)
end

local function leave_line(key, member)
  redis_call('ZREM', prefix .. 'line:' .. key, member)
  -- Saving the state lets it expire again once the line is gone.
  edit_state(key)
  if not has_line(key) then clear_timer('key:' .. key) end
end

-- Takes a lane out of every line but `except`'s.
local function unpark(lane, except)
  for key in pairs(lane.lines) do
    if key ~= except then
      lane.lines[key] = nil
      leave_line(key, lane.id)
      wake_line(key)
    end
  end
end

local function forget(waiter)
  local was_in_lane = waiter.state == 'lane'
  move(waiter, nil)
  clear_timer('waiter:' .. waiter.id)
  waiters.remove(waiter)
  local lane = waiter.lane and lanes.put(lanes.get(waiter.lane))
  count_up('actors', waiter.actor or lane.actor, -1)
  if lane then
    lane.waiters = lane.waiters - 1
    if lane.waiters == 0 then
      unpark(lane)
      clear_timer('lane:' .. lane.id)
      lanes.remove(lane)
    elseif was_in_lane then
      wake('lane:' .. lane.id, now)
    end
  end
  if waiter.lock then
    leave_line(waiter.lock, waiter.id)
    local listeners = state_of(waiter.lock).listeners
    if listeners then listeners[waiter.id] = nil end
    announce_lock(waiter.lock)
  end
end
