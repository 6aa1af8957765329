-- Waiters stand in lanes, lanes in groups, and groups in lines.
--
-- A lane is the waiters that differ only in their costs and their own locks. The sorted set `lane:<name>` has them,
-- oldest first, and only the first is ever looked at. A lane's record has its `size` and its `group`.
--
-- A group is named by keys that all its lanes need, so it can move between their lines as one. It ranks its lanes in
-- `group:<name>`, by the turns at the key where it formed. Its record has its `keys`, the one that it `formed_at`, its
-- `address`, its `size` in waiters, and the key that it stands `at`.
--
-- A waiter that waits for a key that is not among its lane's stands alone in that key's line.
local lines = require('lines')
local rankings = require('rankings')
local ranks = require('ranks')
local records = require('records')
local request = require('request')
local timers = require('timers')

local now, prefix = request.now, request.line_prefix
local groups = {LANE = 'l'}
local GROUP, ALONE = 'g', 'w'
-- By lane, once it has been read.
local first_waiters = {}

local function line_of(key, address)
  return {name = lines.name_of(key), address = address, key = key, priority_key = key}
end

local function lanes_of(group)
  local name = prefix .. 'group:' .. group.name
  return {name = name, address = '', key = group.formed_at, priority_key = group.keys[#group.keys]}
end

function groups.first_in(lane)
  if not first_waiters[lane] then
    first_waiters[lane] = records.waiters.get(redis.call('ZRANGE', prefix .. 'lane:' .. lane.name, '0', '0')[1])
  end
  return first_waiters[lane]
end

local function open_lane(name)
  local lane = records.lanes.get(name)
  return lane, groups.first_in(lane)
end

local function open_group_or_waiter(marked_name)
  local name = string.sub(marked_name, 2)
  if string.sub(marked_name, 1, 1) == ALONE then return records.waiters.get(name), records.waiters.get(name) end
  local group = records.groups.get(name)
  return group, rankings.front(lanes_of(group), open_lane)
end

-- The next waiter in one address's part of a line.
function groups.front(key, address)
  return rankings.front(line_of(key, address), open_group_or_waiter)
end

-- For a key at which the waiter's tenant has just had a turn. If the tenant has several groups in this line, one that
-- goes by another key's turns does not learn of that, and hides its other tenants behind this one. So its first lane is
-- placed again, and goes to a second group of the same keys, which forms here.
function groups.after_turn(key, waiter, needs)
  local other, its_waiter = rankings.put_one_again(line_of(key, needs.address), waiter, open_group_or_waiter)
  if other and (other.formed_at or key) ~= key then
    timers.advance(needs.address, timers.WAITER .. its_waiter.name, now)
  end
end

-- The lane that waiters with these needs are in, and its group. Nothing if it is empty.
function groups.lane_for(needs)
  local lane = records.lanes.get(needs.lane)
  return lane, lane and lane.group and records.groups.get(lane.group)
end

local function resize(group, change)
  records.edit(group).size = group.size + change
  records.count(records.BY_KEY, group.at, change)
end

local function enter_line(key, address, item, marked_name, waiter)
  lines.addresses(key)[address] = true
  return rankings.put(line_of(key, address), item, marked_name, waiter)
end

local function leave_line(key, address, item)
  rankings.remove(line_of(key, address), item)
  lines.wake_line(key)
end

local function leave_group(lane, group)
  rankings.remove(lanes_of(group), lane)
  resize(group, -lane.size)
  lane.group = nil
  if group.size > 0 then return lines.wake_line(group.at) end
  leave_line(group.at, group.address, group)
  records.groups.remove(group)
end

function groups.enter_lane(waiter, needs)
  local lane, group = groups.lane_for(needs)
  if not lane then
    lane = records.lanes.add({name = needs.lane, size = 0})
    redis.call('ZADD', prefix .. 'reviews:' .. needs.address, ranks.time_of(waiter.ticket), groups.LANE .. lane.name)
  end
  if lane.size == 0 or waiter.ticket <= groups.first_in(lane).ticket then first_waiters[lane] = nil end
  redis.call('ZADD', prefix .. 'lane:' .. lane.name, waiter.ticket, waiter.name)
  records.edit(lane).size = lane.size + 1
  if group then resize(group, 1) end
end

-- The next of the lane inherits its place, unexamined.
function groups.leave_lane(waiter, needs)
  local lane, group = groups.lane_for(needs)
  redis.call('ZREM', prefix .. 'lane:' .. lane.name, waiter.name)
  first_waiters[lane] = nil
  if lane.size > 1 then
    records.edit(lane).size = lane.size - 1
    resize(group, -1)
    return lines.wake_line(group.at)
  end
  leave_group(lane, group)
  records.lanes.remove(lane)
  redis.call('ZREM', prefix .. 'reviews:' .. needs.address, groups.LANE .. lane.name)
end

local function digest(...)
  return string.sub(redis.sha1hex(table.concat({...}, '\n')), 1, 12)
end

-- Puts the lane that this waiter leads in the group of these keys. If the waiter is then that group's next, the group
-- goes to the line of `key`, to be looked at again at `at`. `is_front` is whether it led a line.
function groups.stand(waiter, needs, keys, key, at, is_front)
  local lane, old_group = groups.lane_for(needs)
  local name = digest(needs.address, unpack(keys))
  if old_group and string.sub(old_group.name, 1, #name) == name then
    local needs_turns_here = not is_front and old_group.at == key and old_group.formed_at ~= key
    name = needs_turns_here and name .. digest(key) or old_group.name
  end
  local group = records.groups.get(name)
    or records.groups.add({name = name, keys = keys, formed_at = key, address = needs.address, size = 0})
  if group ~= old_group then
    if old_group then leave_group(lane, old_group) end
    records.edit(lane).group = name
    resize(group, lane.size)
  end
  rankings.put(lanes_of(group), lane, lane.name, waiter)
  local front = group.size == lane.size and waiter or rankings.front(lanes_of(group), open_lane)
  if front == waiter and group.at ~= key then
    if group.at then leave_line(group.at, group.address, group) end
    records.count(records.BY_KEY, group.at, -group.size)
    records.count(records.BY_KEY, key, group.size)
    records.edit(group).at = key
  end
  local has_moved = enter_line(group.at, group.address, group, GROUP .. name, front)
  if front == waiter or has_moved then
    timers.advance(group.address, timers.LINE .. group.at, front == waiter and at or now)
  end
end

function groups.stand_alone(waiter, needs, at)
  enter_line(waiter.at, needs.address, waiter, ALONE .. waiter.name, waiter)
  timers.advance(needs.address, timers.LINE .. waiter.at, at)
end

function groups.leave_alone(waiter, needs)
  leave_line(waiter.at, needs.address, waiter)
end

return groups
