-- Lanes: which claims a waiter's lane has, and in whose line the lane stands.
--
-- A lane stands in the line of the one key that holds back its first waiter. So a tenant that waits for
-- its own limit is not in the shared limit's line at all.
local claims = require('claims')
local lines = require('lines')
local places = require('places')
local pools = require('pools')
local ranks = require('ranks')
local records = require('records')
local request = require('request')
local states = require('states')
local timers = require('timers')

local now, prefix = request.now, request.prefix
local lanes = {}

-- A lane moves twice in the ordinary course: to its tenant's limit, and back to a shared one.
local MOVES_WHEN_STARVING = 3

function lanes.members_of(id)
  return prefix .. 'lane:' .. id
end

local function digest(parts)
  return string.sub(redis.sha1hex(table.concat(parts, '\n')), 1, 12)
end

-- Splits a message's needs into what its lane shares and what is the waiter's own. A lane's id is its
-- `shape`, from the keys, and then its `terms`, from the limits on those keys. A claim whose policy is not
-- to wait is left out: the worker applies that policy when the message is taken.
function lanes.split(needs)
  local parts = {claims = {}}
  local shape = {needs.address, needs.priority, needs.tenant or '', tostring(needs.fair)}
  local terms = {needs.weight, needs.time_limit}
  for _, claim in ipairs(needs.claims) do
    if claims.keeps_order(claim) then
      parts.locks = parts.locks or {}
      parts.locks[#parts.locks + 1] = claim
    elseif claim.waits then
      parts.claims[#parts.claims + 1], shape[#shape + 1], terms[#terms + 1] = claim, claim.key, claims.terms(claim)
      for _, rule in ipairs(claim.rules or {}) do
        if rule.cost ~= 1 then
          parts.costs = parts.costs or {}
          parts.costs[rule.id .. claim.key] = rule.cost
        end
      end
    else
      parts.partial, parts.other_keys = true, parts.other_keys or {}
      parts.other_keys[#parts.other_keys + 1] = claim.key
    end
  end
  parts.shape, parts.terms = digest(shape), digest(terms)
  return parts
end

function lanes.set_terms(lane, needs, parts)
  lane.claims, lane.terms, lane.weight, lane.time_limit = parts.claims, parts.terms, needs.weight, needs.time_limit
  return records.lanes.put(lane)
end

-- Counts one more waiter in the lane for these needs, which is made if it is new. `disown` counts one less.
function lanes.adopt(needs, parts)
  local id = parts.shape .. parts.terms
  local lane = records.lanes.get(id)
  if not lane then
    lane = {id = id, address = needs.address, priority = needs.priority, tenant = needs.tenant, fair = needs.fair}
    lane.waiters, lane.moves, lane.places = 0, 0, {}
    lanes.set_terms(lane, needs, parts)
    redis.call('ZADD', prefix .. 'reviews:' .. lane.address, now, timers.LANE .. id)
  end
  lane.waiters = lane.waiters + 1
  return records.lanes.put(lane)
end

function lanes.leave_lines(lane, kept)
  for key in pairs(lane.places) do
    if not (kept and kept[key]) then places.leave(lane, key) end
  end
end

function lanes.disown(lane)
  records.lanes.put(lane).waiters = lane.waiters - 1
  if lane.waiters > 0 or redis.call('EXISTS', lanes.members_of(lane.id)) == 1 then return end
  lanes.leave_lines(lane)
  timers.clear(lane.address, timers.LANE .. lane.id)
  redis.call('ZREM', prefix .. 'reviews:' .. lane.address, timers.LANE .. lane.id)
  records.lanes.remove(lane)
end

-- The lane's claims, at this waiter's costs. A cost that a lowered limit can never fit must not block the
-- lane. It counts for nothing here, and the worker that takes the message dead-letters it.
function lanes.claims_for(lane, waiter)
  for _, claim in ipairs(lane.claims) do
    for _, rule in ipairs(claim.rules or {}) do
      local cost = waiter.costs and waiter.costs[rule.id .. claim.key] or 1
      rule.cost = cost <= (rule.burst or rule.count) and cost or 0
    end
  end
  return lane.claims
end

function lanes.may_deadlock(claim, waiter)
  return claim.kind == 'lock' and waiter.locks and require('lock_lines').may_deadlock(claim.key, waiter)
end

-- The claim that holds the waiter back longest, and until when. `is_first` is whether it leads its lane.
function lanes.obstacle(lane, waiter, is_first)
  local slowest, latest = nil, now
  for _, claim in ipairs(lanes.claims_for(lane, waiter)) do
    local at = claims.ready_at(claim)
    if at > latest then slowest, latest = claim, at end
  end
  if slowest then return slowest, latest end
  for _, claim in ipairs(lane.claims) do
    if next(lines.heads(claim.key)) then
      local place = is_first and lane.places[claim.key]
      local rank = place and place.entry and string.sub(place.entry, 1, lines.RANK_LENGTH)
      -- With a band alone for its rank, it gives way only to a better priority.
      if lanes.may_deadlock(claim, waiter) then rank = ranks.band_in(waiter.rank) end
      local at = pools.give_way_until(claim, lane.address, rank or places.rank_for(claim, lane, waiter.ticket))
      if at and (not slowest or claim.key == lane.at) then slowest, latest = claim, at end
    end
  end
  return slowest, latest
end

-- About how long the claim can take to have room again.
local function span_of(claim)
  local span = claim.kind == 'lock' and math.max(states.of(claim.key).hold_time or 0, pools.BUSY_AFTER) or 0
  for _, rule in ipairs(claim.rules or {}) do span = math.max(span, rule.period + rule.margin) end
  return span
end

-- Two busy limits or locks may never be free together, and would pass a lane back and forth for ever. Such a lane
-- keeps its place at the slower one for a while. Every lane agrees on which that is, so two cannot deadlock.
local function claim_to_keep(lane, obstacle, at)
  if lane.kept_until and lane.kept_until <= now then lane.moves, lane.kept_until = 0, nil end
  if lane.moves < MOVES_WHEN_STARVING or span_of(obstacle) == 0 then return nil end
  for _, claim in ipairs(lane.claims) do
    local span, other_span = span_of(claim), span_of(obstacle)
    local is_slower = span > other_span or (span == other_span and claim.key < obstacle.key)
    -- A lock is ready when its holder ends, which the lease does not tell.
    local ready_at = obstacle.rules and claims.ready_at(obstacle) or states.of(obstacle.key).paused or now
    if lane.places[claim.key] and is_slower and (lane.kept_until or ready_at <= now + span) then
      local enough = obstacle.rules and math.min(at, now + span) + span or now + 2 * other_span
      lane.kept_until = lane.kept_until or enough
      return claim
    end
  end
end

-- Puts the lane in the claim's line, to be looked at again at `at`.
function lanes.park(lane, waiter, claim, at)
  local kept = claim_to_keep(lane, claim, at)
  lanes.leave_lines(lane, {[claim.key] = true, [kept and kept.key or claim.key] = true})
  if kept then timers.advance(lane.address, timers.KEY .. kept.key, lane.kept_until) end
  if claim.key ~= lane.at then
    local size = redis.call('ZCARD', lanes.members_of(lane.id))
    records.count(records.BY_KEY, lane.at, -size)
    records.count(records.BY_KEY, claim.key, size)
    lane.at, lane.moves = claim.key, lane.moves + 1
  end
  places.stand(lane, claim, waiter.ticket)
  timers.advance(lane.address, timers.KEY .. claim.key, at)
end

return lanes
