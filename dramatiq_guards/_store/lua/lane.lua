-- Moving lanes forward. A lane stands in the line of the one key that blocks its oldest waiter, so
-- a tenant that waits for its own limit is not in the shared limit's line at all.

local MOST_AWAITED = 64
local MOST_MISSING = 3

-- Whether another lane with an older ticket stands in this key's line.
local function is_queued(key, ticket, lane_id)
  local first, first_ticket = entry_at('line:' .. key, 0)
  if first and first == lane_id then first, first_ticket = entry_at('line:' .. key, 1) end
  return first and first_ticket < ticket
end

local function park(lane, key, ticket, keeps_places)
  if not keeps_places then unpark(lane, key) end
  if key ~= lane.at then
    local size = redis_call('ZCARD', prefix .. 'lane:' .. lane.id)
    count_up('counts', lane.at, -size)
    count_up('counts', key, size)
    lane.at, lane.moves = key, lane.moves + 1
  end
  local previous = lane.lines[key]
  if previous == ticket then return end
  lane.lines[key] = ticket
  redis_call('ZADD', prefix .. 'line:' .. key, ticket, lane.id)
  if not previous then
    edit_state(key)
  elseif entry_at('line:' .. key, 0) ~= lane.id then
    wake_line(key)
  end
end

-- Two busy limits may never be free together, and would pass a lane back and forth for ever.
-- After a few moves it keeps its place in the slower one's line.
local function is_starving(lane, blocker, at)
  if lane.moves < 3 or blocker.kind ~= 'rate' then return false end
  for _, claim in ipairs(lane.claims) do
    if claim ~= blocker and lane.lines[claim.key] then
      for _, rule in ipairs(claim.rules or {}) do
        if at <= now + rule.period + rule.margin then return true end
      end
    end
  end
  return false
end

-- A queue that does not deliver gets one more message now and then, not the whole lane.
local function is_stalled(lane)
  if lane.missing < MOST_MISSING then return lane.awaited >= (lane.scouting and 1 or MOST_AWAITED) end
  if lane.awaited > 0 then return true end
  if lane.resume > now then wake('lane:' .. lane.id, lane.resume) return true end
  lane.rest = min(2 * (lane.rest or GRACE), request.lease - GRACE)
  return false
end

local function each_rule(claims, visit)
  local index = 0
  for _, claim in ipairs(claims) do
    for _, rule in ipairs(claim.rules or {}) do
      index = index + 1
      visit(rule, index)
    end
  end
end

-- Gives the lane's rules this waiter's costs, and says whether they can ever fit.
local function price(lane, waiter)
  local fits = true
  each_rule(lane.claims, function(rule, index)
    rule.cost = waiter.costs and waiter.costs[index] or 1
    fits = fits and rule.cost <= (rule.burst or rule.count)
  end)
  return fits
end

-- The claim that is ready last and when, and a claim whose line has an older lane.
local function obstacles(lane, waiter)
  local place, slowest, latest, queued = {ticket = waiter.ticket, share = 1}, nil, now, nil
  for _, claim in ipairs(lane.claims) do
    local at = ready_at(claim, place)
    if at > latest then slowest, latest = claim, at end
    if is_queued(claim.key, waiter.ticket, lane.id) and (not queued or claim.key == lane.at) then
      queued = claim
    end
  end
  return slowest, latest, queued
end

local function advance(lane)
  lanes.put(lane)
  while true do
    local id, ticket = entry_at('lane:' .. lane.id, 0)
    lane.stalled = id and is_stalled(lane) or nil
    if not id or lane.stalled then return unpark(lane) end

    -- A deploy has changed an outdated lane's limits, and may have changed a scouting one's. Its
    -- messages go and ask the running code, as does one that a lowered limit can never fit.
    local waiter = waiters.get(id)
    local unchecked = lane.outdated or lane.scouting or not price(lane, waiter)
    local slowest, at, queued = nil, now, nil
    if not unchecked then slowest, at, queued = obstacles(lane, waiter) end
    local near = at <= now + request.lead
    if near and queued then return park(lane, queued.key, ticket) end
    if near and budget <= 0 then
      if lane.at then park(lane, slowest and slowest.key or lane.at, ticket, true) end
      return wake('lane:' .. lane.id, now)
    end
    local may, again = may_call(at)
    if not may then
      park(lane, slowest.key, ticket, is_starving(lane, slowest, at))
      return wake('key:' .. slowest.key, again)
    end
    lane.moves = 0
    call(waiter, at, lane, not unchecked and lane.claims)
  end
end

local function enter_lane(waiter)
  move(waiter, 'lane')
  if entry_at('lane:' .. waiter.lane, 0) == waiter.id then advance(lanes.get(waiter.lane)) end
end
