-- Where a lane stands in a key's line.
--
-- A tenant may have many lanes, and a start changes the turn of them all. So only its oldest lane is in the
-- line. All of them have a seat in the sorted set `seats:<address>:<key>`, by band, tenant and ticket.
-- A lane's place on a key is its `seat`, and its `entry` if it is the one in the line.
local lines = require('lines')
local ranks = require('ranks')
local records = require('records')
local request = require('request')
local timers = require('timers')
local turns = require('turns')

local places = {}

-- Keeps a script short.
local MOST_WOKEN = 20

-- A lock's order changes only by a `fair_key` that was given.
function places.tenant_on(claim, needs)
  return (claim.kind ~= 'lock' or needs.fair) and needs.tenant or nil
end

-- The rank that a message with these needs would get now.
function places.rank_for(claim, needs, ticket)
  local band = ranks.band(needs.priority, claim)
  return ranks.of(band, turns.next_of(claim.key, band, places.tenant_on(claim, needs)), ticket)
end

function places.seats_of(key, address)
  return request.prefix .. 'seats:' .. address .. ':' .. key
end

-- The first lanes of the seat's group that still stand there.
local function first_lanes(key, address, seat, most)
  return lines.first_seated(places.seats_of(key, address), seat, most, function(id, found)
    local lane = records.lanes.get(id)
    return lane and lane.places[key] and lane.places[key].seat == found and lane
  end)
end

local function enter_line(lane, key)
  local place = records.lanes.put(lane).places[key]
  local band, ticket = ranks.band_in(place.seat), ranks.ticket_in(place.seat)
  place.entry = place.entry or ranks.of(band, turns.next_of(key, band, place.tenant), ticket) .. lines.LANE .. lane.id
  lines.add(key, lane.address, place.entry)
end

local function leave_line(lane, key)
  local place = records.lanes.put(lane).places[key]
  if place.entry then lines.remove(key, lane.address, place.entry) end
  place.entry = nil
end

function places.leave(lane, key)
  local place = lane.places[key]
  local was_in_line = place.entry
  redis.call('ZREM', places.seats_of(key, lane.address), place.seat)
  leave_line(lane, key)
  lane.places[key] = nil
  local next_lane = was_in_line and first_lanes(key, lane.address, place.seat, 1)[1]
  if next_lane then
    enter_line(next_lane, key)
    lines.wake(key)
  end
end

-- Until turns begin, everything in a band is one tenant's.
local function begin_turns_if_shared(key, band, tenant)
  local entry = lines.any_in_band(key, band)
  if not entry or turns.have_begun(key, band) then return end
  local mark, id = lines.parse(entry)
  local other = mark == lines.LANE and records.lanes.get(id)
  local place = other and other.places[key] or {}
  if place.tenant ~= tenant then turns.begin(key, band) end
end

-- Standing where it already stands changes nothing, but restores a line that was deleted.
function places.stand(lane, claim, ticket)
  local key, band, tenant = claim.key, ranks.band(lane.priority, claim), places.tenant_on(claim, lane)
  local seat = ranks.seat(band, tenant, ticket) .. lane.id
  if lane.places[key] and lane.places[key].seat ~= seat then places.leave(lane, key) end
  begin_turns_if_shared(key, band, tenant)
  records.lanes.put(lane).places[key] = lane.places[key] or {seat = seat, tenant = tenant}
  redis.call('ZADD', places.seats_of(key, lane.address), '0', seat)
  local first = first_lanes(key, lane.address, seat, 2)
  if first[1] ~= lane then return end
  enter_line(lane, key)
  if first[2] and first[2].places[key].entry then leave_line(first[2], key) end
end

-- The tenant may have had a turn at another address since the lane entered the line. Returns whether it had.
function places.catch_up(lane, key)
  local place = lane.places[key]
  local earned = turns.earned(key, ranks.band_in(place.entry), place.tenant)
  if not earned or earned <= ranks.turn_in(place.entry) then return false end
  leave_line(lane, key)
  enter_line(lane, key)
  lines.wake(key)
  return true
end

-- Has the first lanes that stand in a line looked at, whatever is ahead of them. A review reaches the rest.
function places.wake_lanes(key)
  for address in pairs(lines.heads(key)) do
    for _, seat in ipairs(redis.call('ZRANGE', places.seats_of(key, address), 0, MOST_WOKEN - 1)) do
      timers.advance(address, timers.LANE .. string.sub(seat, lines.RANK_LENGTH + 1), request.now)
    end
  end
end

-- What a start costs its tenant. A free message still takes a place under a limit that counts starts.
local function cost_of(claim)
  local cost = 0
  for _, rule in ipairs(claim.rules or {}) do
    if rule.weighted then cost = math.max(cost, rule.cost) end
  end
  return cost > 0 and cost or 1
end

-- Charges a start to its tenant's turn. `needs` is the message's lane, if it has waited.
function places.use_turn(claim, needs)
  local key, band, tenant = claim.key, ranks.band(needs.priority, claim), places.tenant_on(claim, needs)
  if not next(lines.heads(key)) then return end
  -- A tenant that only ever waits for its own limit is never in this line, and must take turns all the same.
  begin_turns_if_shared(key, band, tenant)
  if not turns.have_begun(key, band) then return end
  local place = needs.places and needs.places[key]
  local turn = turns.earned(key, band, tenant) or place and place.entry and ranks.turn_in(place.entry)
  turns.use(key, band, tenant, turn or turns.of_newcomer(key, band), cost_of(claim) / needs.weight)
end

return places
