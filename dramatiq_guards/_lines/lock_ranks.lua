-- The rank of a message at the locks that keep their order. It has one rank at all of them.
--
-- With a `fair_key`, a waiter also has a `seat` at each lock, in the sorted set `lock-seats:<address>:<key>`.
-- It gets a turn once it has its tenant's first seat at them all, and until then ranks after those that have
-- one. So only starts are charged, and a tenant owes nothing for messages that were purged or expired.
local claims = require('claims')
local lines = require('lines')
local ranks = require('ranks')
local records = require('records')
local request = require('request')
local turns = require('turns')

local lock_ranks = {}

function lock_ranks.seats_of(key, address)
  return request.prefix .. 'lock-seats:' .. address .. ':' .. key
end

-- The first waiters of the seat's tenant that still sit there.
function lock_ranks.first_seated(key, address, seat, most)
  return lines.first_seated(lock_ranks.seats_of(key, address), seat, most, function(id, found)
    local waiter = records.waiters.get(id)
    return waiter and waiter.seat == found and (waiter.state == 'behind' or waiter.state == 'lane') and waiter
  end)
end

local function latest_turn(locks, turn_at, band, tenant)
  local latest = ranks.FIRST_TURN
  for _, claim in ipairs(locks) do
    local turn = turn_at(claim.key, band, tenant)
    if turn and turn > latest then latest = turn end
  end
  return latest
end

-- Each lock has a clock of its own. One that is behind would let later messages pass a waiter that needs several.
local function align(locks, turn_at, band)
  local turn = latest_turn(locks, turn_at, band)
  for _, claim in ipairs(locks) do
    if turn_at(claim.key, band) < turn then turns.skip_to(claim.key, band, turn) end
  end
  return turn
end

-- The rank that a message with these needs would get now.
function lock_ranks.rank_for(needs, ticket)
  local locks, band = {}, ranks.band(needs.priority, {})
  for _, claim in ipairs(needs.claims) do
    if claims.keeps_order(claim) then locks[#locks + 1] = claim end
  end
  if not needs.fair then return ranks.of(band, latest_turn(locks, turns.of_newcomer, band), ticket) end
  local seat = ranks.seat(band, needs.tenant, ticket)
  for _, claim in ipairs(locks) do
    local first = lock_ranks.first_seated(claim.key, needs.address, seat, 1)[1]
    if first and first.ticket < ticket then return ranks.of(band, ranks.NO_TURN, ticket) end
  end
  return ranks.of(band, latest_turn(locks, turns.next_of, band, needs.tenant), ticket)
end

local function tenant_of(waiter)
  local lane = waiter.seat and records.lanes.get(waiter.lane)
  return lane and lane.tenant or nil
end

-- The turn that a seated waiter should have by now.
function lock_ranks.due_turn(waiter)
  for _, claim in ipairs(waiter.locks) do
    local first = lock_ranks.first_seated(claim.key, waiter.address, waiter.seat, 1)[1]
    if first and first ~= waiter then return ranks.NO_TURN end
  end
  local band, turn = ranks.band_in(waiter.rank), ranks.turn_in(waiter.rank)
  if turn == ranks.NO_TURN then
    for _, claim in ipairs(waiter.locks) do turns.begin(claim.key, band) end
    align(waiter.locks, turns.at_clock, band)
    return latest_turn(waiter.locks, turns.next_of, band, tenant_of(waiter))
  end
  -- Its tenant may have had a turn at another address since.
  local earned = latest_turn(waiter.locks, turns.earned, band, tenant_of(waiter))
  return earned > turn and earned or turn
end

-- Gives a waiter that joins its rank, and its seat.
function lock_ranks.give_rank(waiter, needs)
  local band = ranks.band(needs.priority, {})
  local turn = needs.fair and ranks.NO_TURN or align(waiter.locks, turns.of_newcomer, band)
  waiter.rank = ranks.of(band, turn, waiter.ticket)
  waiter.seat = needs.fair and ranks.seat(band, needs.tenant, waiter.ticket) .. waiter.id or nil
end

local function charge(locks, rank, tenant, weight)
  for _, claim in ipairs(locks) do
    turns.use(claim.key, ranks.band_in(rank), tenant, ranks.turn_in(rank), 1 / weight)
  end
end

function lock_ranks.use_turn(waiter, lane)
  charge(waiter.locks, waiter.rank, tenant_of(waiter), lane.weight)
end

-- For a message that starts without waiting.
function lock_ranks.use_turn_at(claim, needs)
  local band, tenant = ranks.band(needs.priority, {}), needs.fair and needs.tenant or nil
  charge({claim}, ranks.of(band, turns.next_of(claim.key, band, tenant), 0), tenant, needs.weight)
end

return lock_ranks
