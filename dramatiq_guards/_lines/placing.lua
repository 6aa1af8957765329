-- Where a waiter goes. Only `place` decides that.
local claims = require('claims')
local groups = require('groups')
local obstacles = require('obstacles')
local ranks = require('ranks')
local records = require('records')
local request = require('request')
local timers = require('timers')

local now = request.now
local placing = {}

-- No lane stands for these waiters, so each has its own review.
local IS_REVIEWED = {alone = true, booked = true}

-- The set of the waiters that are behind those of an address, and this waiter's member of it.
local function as_follower(waiter, needs, address)
  return require('pools').followers_of(address), needs.address .. '\t' .. waiter.name
end

-- Takes a waiter from wherever it stands. It is then 'loose', until the script puts it somewhere. It keeps its orders.
function placing.lift(waiter, needs)
  local state = waiter.state
  if state == 'loose' then return end
  if not state then groups.leave_lane(waiter, needs) end
  if state == 'alone' then groups.leave_alone(waiter, needs) end
  if state == 'booked' then require('bookings').cancel(waiter, needs) end
  if IS_REVIEWED[state] then
    redis.call('ZREM', request.line_prefix .. 'reviews:' .. needs.address, timers.WAITER .. waiter.name)
  end
  if waiter.follows then redis.call('SREM', as_follower(waiter, needs, waiter.follows)) end
  records.count(records.BY_KEY, waiter.at, -1)
  timers.clear(needs.address, timers.WAITER .. waiter.name)
  records.edit(waiter).state, waiter.at, waiter.follows = 'loose', nil, nil
end

-- For a state outside the lanes, under the key that operators will see it at.
function placing.move(waiter, needs, state, key)
  placing.lift(waiter, needs)
  waiter.state, waiter.at = state, key
  records.count(records.BY_KEY, key, 1)
  if IS_REVIEWED[state] then
    local reviews = request.line_prefix .. 'reviews:' .. needs.address
    redis.call('ZADD', reviews, ranks.time_of(waiter.ticket), timers.WAITER .. waiter.name)
  end
end

local function move_to_lane(waiter, needs)
  if not waiter.state then return end
  placing.lift(waiter, needs)
  waiter.state = nil
  groups.enter_lane(waiter, needs)
end

-- A waiter whose quota is paused leaves its orders, so that one paused tenant does not stop a lock for all.
local function follow_pauses(waiter, needs)
  local is_paused = nil
  for _, key in ipairs(needs.yields) do is_paused = is_paused or claims.paused_until(key) > now or nil end
  if is_paused == waiter.yielded then return needs end
  local was_in_lane = not waiter.state
  placing.lift(waiter, needs)
  require('orders').leave(waiter, needs)
  -- The rest of its lane have the same quota.
  local lane = is_paused and was_in_lane and groups.lane_for(needs)
  if lane then timers.advance(needs.address, timers.WAITER .. groups.first_in(lane).name, now) end
  waiter.yielded = is_paused
  needs = records.needs_of(waiter)
  require('orders').enter(waiter, needs)
  return needs
end

-- A waiter that is behind in an order stands in no line, so it holds up nobody but those behind it there.
local function stays_behind(waiter, needs)
  for _, key in ipairs(needs.orders) do
    local is_behind, other_address = require('orders').is_behind(waiter, needs, key)
    if is_behind then
      placing.move(waiter, needs, 'behind', key)
      waiter.follows = other_address
      if other_address then redis.call('SADD', as_follower(waiter, needs, other_address)) end
      return true
    end
  end
end

-- A lane that waits for a key of its own has a group of its own. That may then move on, as one, to a fixed key.
local function group_keys(needs, key, group, was_at)
  local keys, is_fixed = {}, {}
  for index, fixed in ipairs(needs.fixed) do keys[index], is_fixed[fixed] = fixed, true end
  if not is_fixed[key] then
    keys[#keys + 1] = key
  elseif was_at and group and (was_at == key or not is_fixed[was_at]) then
    return group.keys
  end
  return keys
end

-- A waiter that could start, but has no thread yet, waits where it stands, or else for its turn at the threads.
local function claim_to_wait_at(needs, was_at)
  local chosen = needs.claims[1]
  for _, claim in ipairs(needs.claims) do
    if claim.key == was_at then return claim end
    if not needs.outside_lane[claim.key] then chosen = claim end
  end
  return chosen
end

-- Puts a waiter where it must wait. With `has_thread`, it returns true instead if the waiter can start.
-- `is_front` is whether it is known to lead the line that it stands in.
function placing.place(waiter, has_thread, is_front)
  local needs = follow_pauses(waiter, records.needs_of(waiter))
  if stays_behind(waiter, needs) then return false end
  local lane, group = groups.lane_for(needs)
  local first = lane and groups.first_in(lane)
  if first and first ~= waiter and (first.ticket < waiter.ticket or not waiter.state) then
    move_to_lane(waiter, needs)
    return false
  end

  local was_at = first == waiter and group.at or waiter.state == 'alone' and waiter.at or nil
  local claim, at = obstacles.slowest(waiter, needs, was_at, is_front)
  -- The caller may leave it where it stands after all, so it must stand somewhere.
  if not claim and has_thread and waiter.state ~= 'loose' then return true end
  claim = claim or claim_to_wait_at(needs, was_at)

  if at > now then require('pauses').report_stop(claim.key, at) end
  if was_at and was_at ~= claim.key then records.edit(waiter).moves = (waiter.moves or 0) + 1 end
  local is_passed_over = was_at ~= claim.key and (waiter.moves or 0) >= obstacles.MOVES_WHEN_PASSED_OVER
  local booked_for = is_passed_over and require('bookings').time_for(waiter, needs)
  if booked_for then
    placing.move(waiter, needs, 'booked', claim.key)
    require('bookings').book(waiter, needs, booked_for)
    timers.advance(needs.address, timers.WAITER .. waiter.name, at)
  elseif needs.outside_lane[claim.key] then
    if waiter.state ~= 'alone' or was_at ~= claim.key then placing.move(waiter, needs, 'alone', claim.key) end
    groups.stand_alone(waiter, needs, at)
  else
    local keys = group_keys(needs, claim.key, first == waiter and group, was_at)
    move_to_lane(waiter, needs)
    groups.stand(waiter, needs, keys, claim.key, at, is_front)
  end
  return false
end

return placing
