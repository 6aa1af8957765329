-- A ranking sorts its items by priority, then by their tenants' turns, then by ticket. A line ranks groups in this
-- way, and a group ranks lanes. An item stands for its first waiter.
--
-- A start changes the turn of all a tenant's items, so only the tenant has a turn. One sorted set has three sorts
-- of member, each after the address:
--   entry    \t priority turn ticket tenant     one for each tenant. The first entry names who is next
--   pointer  \n priority tenant ! turn ticket   finds the tenant's entry
--   seat     \n priority tenant ticket item     one for each item, which has it as its field `seat`
--
-- Turns and first waiters only move back, unless `put` is called. So a member may be too far forward, and `front`
-- puts it right only if that would change the answer. A line with one lane is never rewritten.
--
-- A ranking has the `name` of its sorted set, its `address`, the `key` whose turns it goes by, and `priority_key`.
local ranks = require('ranks')
local records = require('records')
local turns = require('turns')

local PRIORITY, TURN, TICKET, TENANT = ranks.PRIORITY, ranks.TURN, ranks.TICKET, ranks.TENANT
local rankings = {}

-- The first members that start with this text. A tilde sorts after all that may follow it.
local function starting_with(ranking, start, most)
  return redis.call('ZRANGEBYLEX', ranking.name, '[' .. start, '(' .. start .. '~', 'LIMIT', '0', most)
end

local function entry_of(ranking, priority, turn_and_ticket, tenant)
  return ranking.address .. '\t' .. priority .. turn_and_ticket .. tenant
end

-- Returns the priority, the turn and the tenant.
local function parse_entry(ranking, entry)
  local before = #ranking.address + 1
  local turn = string.sub(entry, before + PRIORITY + 1, -TICKET - TENANT - 1)
  return string.sub(entry, before + 1, before + PRIORITY), turn, string.sub(entry, -TENANT)
end

-- How the pointer and the seats of one tenant start.
local function row_of(ranking, priority, tenant)
  return ranking.address .. '\n' .. priority .. tenant
end

local function remove_entry(ranking, priority, tenant, pointer)
  redis.call('ZREM', ranking.name, pointer, entry_of(ranking, priority, string.sub(pointer, -TURN - TICKET), tenant))
end

local function write_entry(ranking, priority, tenant, turn_and_ticket)
  local pointer = row_of(ranking, priority, tenant) .. '!' .. turn_and_ticket
  redis.call('ZADD', ranking.name, '0', pointer, '0', entry_of(ranking, priority, turn_and_ticket, tenant))
end

local function priority_and_tenant(ranking, waiter)
  local needs = records.needs_of(waiter)
  return ranks.priority_at(ranking.priority_key, needs), ranks.tenant_at(ranking.key, needs)
end

function rankings.remove(ranking, item)
  local seat, last = item.seat, #ranking.address + 1 + PRIORITY + TENANT
  records.edit(item).seat = nil
  redis.call('ZREM', ranking.name, seat)
  local row = starting_with(ranking, string.sub(seat, 1, last), '2')
  if row[2] then return end
  local priority = string.sub(seat, last - TENANT - PRIORITY + 1, last - TENANT)
  remove_entry(ranking, priority, string.sub(seat, last - TENANT + 1, last), row[1])
end

-- Seats an item by its first waiter. Returns whether that changed its seat.
function rankings.put(ranking, item, item_name, waiter)
  local priority, tenant = priority_and_tenant(ranking, waiter)
  local row, ticket = row_of(ranking, priority, tenant), ranks.ticket(waiter)
  local seat = row .. ticket .. item_name
  if seat == item.seat then return false end
  if item.seat then rankings.remove(ranking, item) end
  local pointer = starting_with(ranking, row, '1')[1]
  records.edit(item).seat = seat
  redis.call('ZADD', ranking.name, '0', seat)
  if pointer then
    if string.sub(pointer, -TICKET) <= ticket then return true end
    remove_entry(ranking, priority, tenant, pointer)
  else
    local other = starting_with(ranking, ranking.address .. '\t' .. priority, '1')[1]
    if other then
      local _, other_turn, other_tenant = parse_entry(ranking, other)
      turns.begin(ranking.key, priority)
      turns.of(ranking.key, priority, other_tenant, other_turn)
    end
  end
  write_entry(ranking, priority, tenant, turns.of(ranking.key, priority, tenant) .. ticket)
  return true
end

-- The waiter that is next. `open(item_name)` gives an item and its first waiter.
function rankings.front(ranking, open)
  while true do
    local entry, rival = unpack(starting_with(ranking, ranking.address .. '\t', '2'))
    if not entry then return nil end
    local priority, stored_turn, tenant = parse_entry(ranking, entry)
    local turn = stored_turn
    if rival then
      if parse_entry(ranking, rival) == priority then turns.begin(ranking.key, priority) end
      turn = turns.of(ranking.key, priority, tenant, turn)
    end
    local row = row_of(ranking, priority, tenant)
    local pointer, seat, next_seat = unpack(starting_with(ranking, row, '3'))
    local ticket, item_name = string.sub(seat, #row + 1, #row + TICKET), string.sub(seat, #row + TICKET + 1)
    if turn ~= stored_turn or (rival and rival < entry_of(ranking, priority, turn .. ticket, tenant)) then
      remove_entry(ranking, priority, tenant, pointer)
      write_entry(ranking, priority, tenant, turn .. ticket)
    else
      local item, waiter = open(item_name)
      local true_ticket = ranks.ticket(waiter)
      -- Lua compares by the server's locale, which may sort two names otherwise than Redis does. Digits are safe.
      local is_first = row_of(ranking, priority_and_tenant(ranking, waiter)) == row
        and not (next_seat and string.sub(next_seat, #row + 1, #row + TICKET) < true_ticket)
        and not (rival and rival < entry_of(ranking, priority, turn .. true_ticket, tenant))
      if is_first then return waiter end
      rankings.put(ranking, item, item_name, waiter)
    end
  end
end

-- Seats one item of the waiter's tenant afresh, if it has several. Its first waiter may be another tenant's by now,
-- who would otherwise be hidden behind this tenant's backlog. Returns that item and its first waiter.
function rankings.put_one_again(ranking, waiter, open)
  local row = row_of(ranking, priority_and_tenant(ranking, waiter))
  local first, last = '[' .. row, '(' .. row .. '~'
  local seats = redis.call('ZLEXCOUNT', ranking.name, first, last) - 1
  if seats < 2 then return end
  local chosen = 1 + tonumber(string.sub(redis.sha1hex(waiter.name), 1, 6), 16) % seats
  local seat = redis.call('ZRANGEBYLEX', ranking.name, first, last, 'LIMIT', chosen, '1')[1]
  local item_name = string.sub(seat, #row + TICKET + 1)
  local item, its_waiter = open(item_name)
  rankings.put(ranking, item, item_name, its_waiter)
  return item, its_waiter
end

return rankings
