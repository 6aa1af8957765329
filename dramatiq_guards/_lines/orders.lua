-- A lock for one has an order: its waiters by priority and age. With a `fair_key` it has one for each tenant.
-- A lock for several has one only to count its waiters, if it turns messages away (see `LockClaim.has_order`).
--
-- A waiter is in the order of each of its locks from when it joins until it starts, and has one rank in them all.
-- That never changes, so the best waiter is first in each of its orders, and orders cannot deadlock.
--
-- The members of the sorted set `order:<key>` are a tenant, an address, a tab and a rank.
local lines = require('lines')
local ranks = require('ranks')
local records = require('records')
local request = require('request')
local timers = require('timers')

local ORDER = request.line_prefix .. 'order:'
local orders = {}

local function tenant_of(needs)
  return ranks.tenant(needs.fair and not needs.ordered and needs.tenant or nil)
end

local function member_of(waiter, needs)
  return tenant_of(needs) .. needs.address .. '\t' .. ranks.without_turn(waiter, needs)
end

local function name_in(rank)
  return string.sub(rank, ranks.PRIORITY + ranks.TICKET + 1)
end

-- By address, the first rank in one order. It removes an entry that has no waiter, which would stop the lock for good.
-- Redis leaves such an entry when it replays half of a script after two crashes.
local function firsts_in(key, needs)
  local firsts = lines.firsts(ORDER .. key, tenant_of(needs))
  for address, rank in pairs(firsts) do
    local waiter = records.waiters.get(name_in(rank))
    if not (waiter and ranks.ticket(waiter) .. waiter.name == string.sub(rank, ranks.PRIORITY + 1)) then
      redis.call('ZREM', ORDER .. key, tenant_of(needs) .. address .. '\t' .. rank)
      return firsts_in(key, needs)
    end
  end
  return firsts
end

function orders.enter(waiter, needs)
  for _, key in ipairs(needs.orders) do redis.call('ZADD', ORDER .. key, '0', member_of(waiter, needs)) end
end

-- Whoever may be first without it is looked at, unless that one sleeps.
function orders.leave(waiter, needs)
  for _, key in ipairs(needs.orders) do
    if redis.call('ZREM', ORDER .. key, member_of(waiter, needs)) == 1 then
      local own_rank = ranks.without_turn(waiter, needs)
      for address, rank in pairs(firsts_in(key, needs)) do
        local is_next = rank > own_rank and records.waiters.get(name_in(rank)).state ~= 'asleep'
        if is_next then timers.advance(address, timers.WAITER .. name_in(rank), request.now) end
      end
    end
  end
end

-- Whether the waiter is behind another at this lock. If all those are of other addresses, it also returns one of
-- these: should that pool go, the waiter may pass. An `overlap_ordered` one never may.
function orders.is_behind(waiter, needs, key)
  local own_rank, other_address = ranks.without_turn(waiter, needs), nil
  for address, rank in pairs(firsts_in(key, needs)) do
    if rank < own_rank then
      if address == needs.address or needs.ordered then return true end
      if require('pools').gone_at(address) > request.now then other_address = address end
    end
  end
  return other_address ~= nil, other_address
end

function orders.size(key)
  return redis.call('ZCARD', ORDER .. key)
end

-- The names of the next waiters of its address, in one of its orders.
function orders.after(waiter, needs, key, most)
  local start = tenant_of(needs) .. needs.address .. '\t'
  local from = '(' .. member_of(waiter, needs)
  local names = redis.call('ZRANGEBYLEX', ORDER .. key, from, '(' .. start .. '~', 'LIMIT', '0', most)
  for index, member in ipairs(names) do names[index] = name_in(string.sub(member, #start + 1)) end
  return names
end

return orders
