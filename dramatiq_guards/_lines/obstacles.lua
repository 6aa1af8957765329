-- What keeps a message from starting: a key that has no room for it, or a better waiter in a key's line.
local claims = require('claims')
local groups = require('groups')
local lines = require('lines')
local ranks = require('ranks')
local records = require('records')
local request = require('request')
local timers = require('timers')
local turns = require('turns')

local now, NEVER = request.now, request.NEVER
-- One move is ordinary: from a tenant's limit to a shared one.
local obstacles = {MOVES_WHEN_PASSED_OVER = 2}

-- A waiter is not held for a quota whose policy is not to wait, unless an operator has paused it. The worker that
-- takes it applies that policy.
local function waits_for(claim)
  return claim.waits or claim.kind == 'lock'
end

-- When the claim has room for this waiter. Few keys have a booking.
local function ready_for(claim, waiter, needs)
  return lines.booking(claim.key) and require('bookings').ready_at(claim, waiter, needs) or claims.ready_at(claim)
end

-- By the same ranks as rankings.lua sorts by. A waiter that has had its turn gives way only to a better priority.
local function goes_first(other, waiter, key, has_had_turn)
  local its_needs, needs = records.needs_of(other), records.needs_of(waiter)
  local its_priority, priority = ranks.priority_at(key, its_needs), ranks.priority_at(key, needs)
  if its_priority ~= priority or has_had_turn then return its_priority < priority end
  local its_tenant, tenant = ranks.tenant_at(key, its_needs), ranks.tenant_at(key, needs)
  if its_tenant == tenant then return other.ticket < waiter.ticket end
  turns.begin(key, priority)
  local its_turn, turn = turns.of(key, priority, its_tenant), turns.of(key, priority, tenant)
  return its_turn .. ranks.ticket(other) < turn .. ranks.ticket(waiter)
end

-- Until when the waiter must give way in the claim's line. Any change at the line's front wakes it sooner.
-- `is_front` is whether it is known to lead its own address's part.
local function gives_way_until(claim, waiter, needs, has_had_turn, is_front)
  local latest, places_kept = now, 0
  for address in pairs(lines.addresses(claim.key)) do
    local is_own = address == needs.address
    local other = not (is_own and is_front) and groups.front(claim.key, address)
    -- Those that only a pause has held at a quota must not get each other turned away while it has room.
    local is_rival = other and other ~= waiter and (waits_for(claim) or other.state ~= 'alone')
    if is_rival and goes_first(other, waiter, claim.key, has_had_turn) then
      if is_own then return NEVER end
      local pools = require('pools')
      local kept_until = pools.kept_until(claim, address, timers.LINE .. claim.key)
      if pools.is_own(address) then return kept_until end
      if kept_until > now then latest, places_kept = math.max(latest, kept_until), places_kept + 1 end
    end
  end
  -- A lock for several keeps one place for each of those pools, and the rest can be used.
  if claim.kind ~= 'lock' or places_kept == 0 then return latest end
  return math.min(latest, require('bookings').room_at(claim, places_kept))
end

-- For a waiter that is first in its orders: the claim that holds it back longest, and until when.
-- It stands `at` a key, if at any, and `is_front` is whether it is known to lead that line.
function obstacles.slowest(waiter, needs, at, is_front)
  local slowest, latest = nil, now
  for _, claim in ipairs(needs.claims) do
    local ready_at = waits_for(claim) and ready_for(claim, waiter, needs) or require('pauses').halted_until(claim.key)
    -- A tie goes to where it stands, so that it does not move for nothing.
    if ready_at > latest or (slowest and ready_at == latest and claim.key == at) then
      slowest, latest = claim, ready_at
    end
  end
  if slowest then return slowest, latest end
  local was_passed_over = (waiter.moves or 0) >= obstacles.MOVES_WHEN_PASSED_OVER
  for _, claim in ipairs(needs.claims) do
    if waits_for(claim) then
      local stands_here = claim.key == at
      local has_had_turn = was_passed_over and not stands_here
      local turn_at = gives_way_until(claim, waiter, needs, has_had_turn, stands_here and is_front)
      if turn_at > now and (stands_here or not slowest) then slowest, latest = claim, turn_at end
    end
  end
  return slowest, latest
end

local function has_others_ahead(claim, waiter, needs)
  if claim.kind == 'lock' and claim.limit <= 1 then
    if require('orders').is_behind(waiter, needs, claim.key) then return true end
  elseif claim.kind == 'lock' and not claim.waits then
    -- It turns messages away, so those that wait for it count as holders.
    return require('bookings').room_at(claim, require('orders').size(claim.key)) > now
  end
  return gives_way_until(claim, waiter, needs) > now
end

-- Whether a quota that the waiter does not wait for would turn it away.
function obstacles.is_refused(waiter, needs)
  for _, claim in ipairs(needs.claims) do
    if not waits_for(claim) then
      if ready_for(claim, waiter, needs) > now or has_others_ahead(claim, waiter, needs) then return true end
    end
  end
  return false
end

-- For a message that has just arrived: every claim that is not free for it, each with when it has room. Locks come
-- first, and then the one that is ready last. `won` has the keys at which its turn has come already.
function obstacles.all(waiter, needs, won)
  local found = {}
  local lane, group = groups.lane_for(needs)
  local lane_key = lane and groups.first_in(lane).ticket < waiter.ticket and group.at
  for _, claim in ipairs(needs.claims) do
    local at = won[claim.key] and claims.ready_at(claim) or ready_for(claim, waiter, needs)
    if at > now or (not won[claim.key] and (claim.key == lane_key or has_others_ahead(claim, waiter, needs))) then
      local obstacle = {claim = claim, at = at, importance = claim.kind == 'lock' and 2 * NEVER or at}
      if claim.kind == 'threads' then obstacle.importance = 0 end
      table.insert(found, found[1] and found[1].importance >= obstacle.importance and #found + 1 or 1, obstacle)
    end
  end
  return found
end

-- For a message that has just joined the line, if that can be told.
function obstacles.expected_wait(obstacle)
  local claim, overrides = obstacle.claim, require('overrides')
  local waiting, spacing = records.waiting_at(claim.key), 0
  if claim.kind == 'lock' then
    spacing = (require('states').of(claim.key).hold_time or 0) / math.max(overrides.limit(claim.key, claim.limit), 1)
    return spacing > 0 and math.ceil(waiting * spacing) or nil
  end
  for _, rule in ipairs(claim.rules or {}) do
    rule = overrides.rule(claim.key, rule)
    spacing = math.max(spacing, rule.cost * rule.period / rule.count)
  end
  return obstacle.at < NEVER and math.ceil(obstacle.at - now + math.max(waiting - 1, 0) * spacing) or nil
end

return obstacles
