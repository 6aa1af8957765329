-- Gives reviewed waiters the needs that the running code has worked out. New limits on the same keys apply to
-- the whole lane at once. A waiter with other keys moves, and the one behind it is due for a review.
-- Input:  revisions, each with subject, id, origin and needs; and addresses (see pools.lua)
-- Reply:  moved: how many
local claims = require('claims')
local lanes = require('lanes')
local lock_lines = require('lock_lines')
local records = require('records')
local reply = require('reply')
local request = require('request')
local reviews = require('reviews')
local timers = require('timers')
local waiters = require('waiters')

local function has_same_locks(waiter, parts)
  local old, new = waiter.locks or {}, parts.locks or {}
  for index = 1, math.max(#old, #new) do
    local one, other = old[index], new[index]
    if not (one and other and one.key == other.key and claims.terms(one) == claims.terms(other)) then return false end
  end
  return true
end

local function has_same_keys(lane, parts)
  return lane and string.sub(lane.id, 1, #parts.shape) == parts.shape
end

local function give_terms(lane, needs, parts)
  if lane.terms ~= parts.terms then lane.revised = true end
  lanes.set_terms(lane, needs, parts)
end

-- The waiter has left since it was picked, as is usual in a line that moves. Its limits still hold for the rest.
local function revise_lane(subject, needs)
  local lane = string.sub(subject, 1, 1) == timers.LANE and records.lanes.get(string.sub(subject, 2))
  local parts = lanes.split(needs)
  if has_same_keys(lane, parts) then
    give_terms(lane, needs, parts)
    waiters.advance(lane)
  end
end

-- Returns whether the waiter had to move.
local function revise(waiter, needs)
  local lane, parts = waiters.lane_of(waiter), lanes.split(needs)
  local fits = has_same_keys(lane, parts) and has_same_locks(waiter, parts)
  if not fits or (needs.deadline == nil) ~= (waiter.deadline == nil) then
    lock_lines.note_reopening(waiter.locks, needs)
    waiters.clear(waiter)
    waiters.join(waiter, needs)
    return true
  end
  give_terms(lane, needs, parts)
  records.waiters.put(waiter).costs = parts.costs
  waiter.digest = not parts.partial and needs.digest or nil
  -- These change nothing as a rule. They restore a line or a timer that was deleted.
  if waiter.locks then lock_lines.enter(waiter) end
  if waiter.state == 'lane' then redis.call('ZADD', lanes.members_of(lane.id), waiter.ticket, waiter.id) end
  if waiter.state == 'behind' then waiters.pass_locks(waiter) else waiters.advance(lane) end
  return false
end

local moved = 0
for _, revision in ipairs(request.input.revisions) do
  local waiter = records.waiters.get(revision.id)
  local in_line = waiter and waiter.origin == revision.origin and (waiter.state == 'behind' or waiter.state == 'lane')
  if not in_line then
    revise_lane(revision.subject, revision.needs)
  elseif revise(waiter, revision.needs) then
    -- A waiter that is still first has had its review. If its callable never answers the same, more would not end.
    local _, first = reviews.first_of(revision.subject, waiter.address)
    if first ~= waiter.id then redis.call('ZADD', reviews.name_of(waiter.address), 'XX', 0, revision.subject) end
    moved = moved + 1
  end
end
return reply.with({moved = moved})
