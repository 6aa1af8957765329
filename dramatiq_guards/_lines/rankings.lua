-- A ranking sorts its occupants by band, then by their tenants' turns, then by ticket. A line ranks groups in this
-- way, and a group ranks lanes. An occupant stands for its first waiter.
--
-- A start changes the turn of all a tenant's occupants, so only the tenant has a turn. One sorted set has three sorts
-- of member, each after the address:
--   entry    \t band turn ticket tenant        one for each tenant. The first entry names who is next
--   pointer  \n band tenant ! turn ticket      finds the tenant's entry
--   seat     \n band tenant ticket occupant    one for each occupant, which has it as its field `seat`
--
-- Turns and first waiters only move back, unless `seat` is called. So a member may be too far forward, and `front`
-- puts it right only if that would change the answer. A line with one lane is never rewritten.
--
-- A ranking has the `name` of its sorted set, its `address`, the `key` whose turns it goes by, and `band_key`.
local ranks = require('ranks')
local records = require('records')
local turns = require('turns')

local BAND, TURN, TICKET, TENANT = ranks.BAND, ranks.TURN, ranks.TICKET, ranks.TENANT
local rankings = {}

-- The first members that start with this text. A tilde sorts after all that may follow it.
local function starting_with(ranking, start, most)
  return redis.call('ZRANGEBYLEX', ranking.name, '[' .. start, '(' .. start .. '~', 'LIMIT', '0', most)
end

local function entry_of(ranking, band, turn_and_ticket, tenant)
  return ranking.address .. '\t' .. band .. turn_and_ticket .. tenant
end

-- Returns the band, the turn and the tenant.
local function parse_entry(ranking, entry)
  local first = #ranking.address + 2
  local band, turn = string.sub(entry, first, first + BAND - 1), string.sub(entry, first + BAND, -TICKET - TENANT - 1)
  return band, turn, string.sub(entry, -TENANT)
end

-- How the pointer and the seats of one tenant start.
local function row_of(ranking, band, tenant)
  return ranking.address .. '\n' .. band .. tenant
end

local function remove_entry(ranking, band, tenant, pointer)
  redis.call('ZREM', ranking.name, pointer, entry_of(ranking, band, string.sub(pointer, -TURN - TICKET), tenant))
end

local function write_entry(ranking, band, tenant, turn_and_ticket)
  local pointer = row_of(ranking, band, tenant) .. '!' .. turn_and_ticket
  redis.call('ZADD', ranking.name, '0', pointer, '0', entry_of(ranking, band, turn_and_ticket, tenant))
end

local function band_and_tenant(ranking, waiter)
  local needs = records.needs_of(waiter)
  return ranks.band_at(ranking.band_key, needs), ranks.tenant_at(ranking.key, needs)
end

function rankings.remove(ranking, occupant)
  local seat, last = occupant.seat, #ranking.address + 1 + BAND + TENANT
  records.edit(occupant).seat = nil
  redis.call('ZREM', ranking.name, seat)
  local row = starting_with(ranking, string.sub(seat, 1, last), '2')
  if row[2] then return end
  local band = string.sub(seat, last - TENANT - BAND + 1, last - TENANT)
  remove_entry(ranking, band, string.sub(seat, last - TENANT + 1, last), row[1])
end

-- Seats an occupant by its first waiter. Returns whether that changed its seat.
function rankings.seat(ranking, occupant, occupant_name, waiter)
  local band, tenant = band_and_tenant(ranking, waiter)
  local row, ticket = row_of(ranking, band, tenant), ranks.ticket(waiter)
  local seat = row .. ticket .. occupant_name
  if seat == occupant.seat then return false end
  if occupant.seat then rankings.remove(ranking, occupant) end
  local pointer = starting_with(ranking, row, '1')[1]
  records.edit(occupant).seat = seat
  redis.call('ZADD', ranking.name, '0', seat)
  if pointer then
    if string.sub(pointer, -TICKET) <= ticket then return true end
    remove_entry(ranking, band, tenant, pointer)
  else
    local other = starting_with(ranking, ranking.address .. '\t' .. band, '1')[1]
    if other then
      local _, other_turn, other_tenant = parse_entry(ranking, other)
      turns.begin(ranking.key, band)
      turns.of(ranking.key, band, other_tenant, other_turn)
    end
  end
  write_entry(ranking, band, tenant, turns.of(ranking.key, band, tenant) .. ticket)
  return true
end

-- The waiter that is next. `open(occupant_name)` gives an occupant and its first waiter.
function rankings.front(ranking, open)
  while true do
    local entry, rival = unpack(starting_with(ranking, ranking.address .. '\t', '2'))
    if not entry then return nil end
    local band, stored_turn, tenant = parse_entry(ranking, entry)
    local turn = stored_turn
    if rival then
      if parse_entry(ranking, rival) == band then turns.begin(ranking.key, band) end
      turn = turns.of(ranking.key, band, tenant, turn)
    end
    local row = row_of(ranking, band, tenant)
    local pointer, seat, next_seat = unpack(starting_with(ranking, row, '3'))
    local ticket, occupant_name = string.sub(seat, #row + 1, #row + TICKET), string.sub(seat, #row + TICKET + 1)
    if turn ~= stored_turn or (rival and rival < entry_of(ranking, band, turn .. ticket, tenant)) then
      remove_entry(ranking, band, tenant, pointer)
      write_entry(ranking, band, tenant, turn .. ticket)
    else
      local occupant, waiter = open(occupant_name)
      local true_ticket = ranks.ticket(waiter)
      -- Lua compares by the server's locale, which may sort two names otherwise than Redis does. Digits are safe.
      local is_first = row_of(ranking, band_and_tenant(ranking, waiter)) == row
        and not (next_seat and string.sub(next_seat, #row + 1, #row + TICKET) < true_ticket)
        and not (rival and rival < entry_of(ranking, band, turn .. true_ticket, tenant))
      if is_first then return waiter end
      rankings.seat(ranking, occupant, occupant_name, waiter)
    end
  end
end

-- Seats one occupant of the waiter's tenant afresh, if it has several. Its first waiter may be another tenant's by now,
-- who would otherwise be hidden behind this tenant's backlog. Returns that occupant and its first waiter.
function rankings.reseat_one(ranking, waiter, open)
  local row = row_of(ranking, band_and_tenant(ranking, waiter))
  local first, last = '[' .. row, '(' .. row .. '~'
  local seats = redis.call('ZLEXCOUNT', ranking.name, first, last) - 1
  if seats < 2 then return end
  local chosen = 1 + tonumber(string.sub(redis.sha1hex(waiter.name), 1, 6), 16) % seats
  local seat = redis.call('ZRANGEBYLEX', ranking.name, first, last, 'LIMIT', chosen, '1')[1]
  local occupant_name = string.sub(seat, #row + TICKET + 1)
  local occupant, its_waiter = open(occupant_name)
  rankings.seat(ranking, occupant, occupant_name, its_waiter)
  return occupant, its_waiter
end

return rankings
