-- Moves the waiters of formats 1 and 2 into this one, a batch at a time, and then deletes what is left of them.
-- Input:  moves: the last batch, each with its address and id, its message's id, and its needs and deadline;
--         needs (by name); addresses; old_addresses: whose waiters are wanted next; cursor
-- Reply:  see Batch in __init__.py; and the message of each of its waiters
local leases = require('leases')
local old_waiters = require('old_waiters')
local ranks = require('ranks')
local request = require('request')
local states = require('states')
local waiters = require('waiters')

local input, now, V1, V2 = request.input, request.now, request.shared_prefix, request.prefix
local MOST_WAITERS, MOST_BYTES, MOST_KEYS = 50, 500000, 500
-- Names the process that has a batch. Others wait, or they would all work out the needs of the same waiters.
local MOVER, MOVER_LASTS = request.line_prefix .. 'mover', 2000
local batch, answer = {}, {''}

-- When its worker counts as dead. That is a little early, so that it is back in line before its lock passes on.
local function abandoned_at(waiter)
  return leases.end_of(setmetatable({ends = waiter.lease.ends - request.lease / 10}, {__index = waiter.lease}))
end

local function rename_in_unique_key(key, old_id, waiter)
  local sends, names = states.of(key).sends, {id = waiter.id, origin = waiter.origin}
  if not sends then return end
  local pending, run = sends.pending or {}, sends.run or {}
  if pending.waiter and pending.waiter.id == old_id then pending.waiter = names end
  if run.waiter == old_id then run.waiter, run.waits_as = nil, names end
  states.edit(key)
end

local function move(given)
  local address, id = given.address, given.id
  local old, body = old_waiters.read(address, id)
  -- Since it was picked, an old worker may have taken it, or another process have moved it.
  if old and old.state == 'taken' and (old.address ~= address or abandoned_at(old) > now) then return end
  -- A message is kept even if its record is damaged.
  old = old or {ticket = given.ticket}
  local keys, origin = old_waiters.remove(address, id, old), old.origin or id
  if old.state == 'purged' then require('copies').spend(origin) end
  local arrival = {id = given.message_id or old_waiters.message_id(id, origin), origin = origin, ticket = old.ticket}
  if not body or waiters.find(arrival) then return end
  -- Its message has counted this wait's attempt already.
  arrival.needs, arrival.deadline, arrival.copied, arrival.free = given.needs, given.deadline, old.copied, true
  local waiter = waiters.receive(arrival, body)
  waiter.keeper = old.keeper
  if old.lane then
    waiters.line_up(waiter)
  else
    local timers, timer = V2 .. 'due:' .. address, '!' .. id
    if address == '' then timers, timer = V1 .. 'due', 'waiter:' .. id end
    waiters.sleep(waiter, old.at, old.state == 'asleep' and tonumber(redis.call('ZSCORE', timers, timer)) or now)
  end
  for _, key in ipairs(keys) do
    if string.find(key, '^unique:') then rename_in_unique_key(key, id, waiter) end
  end
end

-- Returns whether more may be left to do.
local function list_first_format()
  local list = old_waiters.list_of('')
  if redis.call('ZCARD', list) >= redis.call('HLEN', V1 .. 'waiters') then return false end
  local page = redis.call('HSCAN', V1 .. 'waiters', input.cursor, 'COUNT', MOST_WAITERS)
  for index = 1, #page[2], 2 do
    local waiter = old_waiters.parse_first_format(page[2][index + 1]) or {ticket = 0}
    redis.call('ZADD', list, '0', ranks.ticket(waiter) .. page[2][index])
  end
  batch.cursor = tostring(page[1])
  return true
end

-- Returns whether there was anything to delete.
local function delete_old_keys()
  if redis.call('EXISTS', V1 .. 'waiters', V2 .. 'waiters') > 0 then return false end
  for _, address in ipairs(redis.call('HKEYS', V2 .. 'routes')) do
    redis.call('UNLINK', V2 .. 'due:' .. address, V2 .. 'reviews:' .. address)
  end
  redis.call('UNLINK', V1 .. 'lanes', V1 .. 'due', V1 .. 'ticket', V1 .. 'review', V1 .. 'counts', V1 .. 'actors')
  redis.call('UNLINK', V2 .. 'lanes', V2 .. 'taken', V2 .. 'ranking', V2 .. 'notices')
  redis.call('UNLINK', V2 .. 'addresses', V2 .. 'routes', V2 .. 'served')
  local names = redis.call('SPOP', old_waiters.KEYS, MOST_KEYS)
  if names[1] then redis.call('UNLINK', unpack(names)) end
  return names[1] ~= nil
end

local function list_routes()
  local routes, stored = {}, redis.call('HGETALL', V2 .. 'routes')
  for index = 1, #stored, 2 do
    local served = tonumber(redis.call('HGET', V2 .. 'served', stored[index])) or 0
    routes[#routes + 1] = {address = stored[index], text = stored[index + 1], is_served = served > now - request.lease}
  end
  return request.list(routes)
end

-- The oldest waiters of the wanted addresses, as entries of their lists. Also returns each entry's address.
local function oldest_entries()
  local entries, address_of, is_wanted = {}, {}, {}
  local function add(entry, address) entries[#entries + 1], address_of[entry] = entry, address end
  for _, address in ipairs(input.old_addresses) do
    is_wanted[address] = true
    local list, before = old_waiters.list_of(address), entries[MOST_WAITERS] and '(' .. entries[MOST_WAITERS] or '+'
    for _, entry in ipairs(redis.call('ZRANGEBYLEX', list, '-', before, 'LIMIT', 0, MOST_WAITERS)) do
      add(entry, address)
    end
    table.sort(entries)
  end
  for _, id in ipairs(redis.call('HVALS', V2 .. 'taken')) do
    local waiter = old_waiters.record(id)
    if waiter and waiter.lease and is_wanted[waiter.address] then
      if abandoned_at(waiter) <= now then
        add(ranks.ticket(waiter) .. id, waiter.address)
      elseif waiter.lease.ends <= now and not leases.is_connected(waiter.lease.worker) then
        -- The store may be just back from an outage, and its worker has a moment to say that it is alive.
        batch.must_wait = true
      end
    end
  end
  table.sort(entries)
  return entries, address_of
end

local function pick()
  local entries, address_of = oldest_entries()
  local picked, bytes = {}, 0
  while entries[#picked + 1] and #picked < MOST_WAITERS and bytes < MOST_BYTES do
    local entry = entries[#picked + 1]
    local address, id = address_of[entry], string.sub(entry, ranks.TICKET + 1)
    local body = select(2, old_waiters.read(address, id)) or ''
    picked[#picked + 1] = {address = address, id = id, ticket = string.sub(entry, 1, ranks.TICKET) - request.NEVER}
    answer[#answer + 1], bytes = body, bytes + #body
  end
  if picked[1] then redis.call('SET', MOVER, request.worker, 'PX', MOVER_LASTS) end
  batch.waiters = request.list(picked)
end

-- A full Redis lets a script write only if it begins by deleting.
local mover = redis.call('GET', MOVER)
redis.call('DEL', mover == request.worker and MOVER or V2 .. 'nothing')
for _, given in ipairs(input.moves) do move(given) end
batch.routes = list_routes()
batch.has_more = require('old_workers').follow() or list_first_format() or delete_old_keys()
if not batch.has_more and input.old_addresses[1] then
  if mover and mover ~= request.worker then batch.must_wait = true else pick() end
end
answer[1] = request.answer(batch)
return answer
