-- The figures for metrics and for the page.
-- Reply:  see Totals in operator_replies.py
local ages = require('ages')
local openings = require('openings')
local ranks = require('ranks')
local records = require('records')
local reply = require('reply')
local request = require('request')
local states = require('states')

local now = request.now

local fields, waiting = redis.call('HGETALL', records.BY_ACTOR), {}
for index = 1, #fields, 2 do waiting[fields[index]] = tonumber(fields[index + 1]) end

-- Both loops remove an index's entry if someone has deleted its record. Otherwise an alert would fire for ever.

local addresses, oldest, due = redis.call('HKEYS', records.BY_ADDRESS), {}, {}
for _, address in ipairs(addresses) do
  local actor, entry = records.actor_of(address), redis.call('ZRANGE', ages.name_of(address), 0, 0)[1]
  due[actor] = (due[actor] or 0) + redis.call('ZCOUNT', request.prefix .. 'due:' .. address, '-inf', now)
  local waiter = entry and records.waiters.get(ages.id_in(entry))
  if waiter and waiter.ticket == ages.ticket_in(entry) then
    oldest[actor] = math.max(oldest[actor] or 0, ranks.waited_since(waiter.ticket))
  elseif entry then
    redis.call('ZREM', ages.name_of(address), entry)
  end
end

local open_for, entry = {}, redis.call('ZRANGE', openings.INDEX, 0, 0)[1]
while entry do
  local actor, since, key = openings.parse(entry)
  local state = states.of(key)
  if state.open_until and state.opening and state.opening.since == since then
    open_for[actor] = math.max(0, now - since)
  else
    redis.call('ZREM', openings.INDEX, entry)
  end
  -- On to the next actor's first entry: a colon sorts after every digit.
  entry = redis.call('ZRANGEBYLEX', openings.INDEX, '(' .. actor .. '\n:', '+', 'LIMIT', 0, 1)[1]
end

return cjson.encode({
  open_circuits = redis.call('ZCOUNT', request.shared_prefix .. 'open', now, '+inf'),
  addresses = reply.list(addresses),
  waiting_by_actor = next(waiting) and waiting,
  due_by_actor = next(due) and due,
  oldest_by_actor = next(oldest) and oldest,
  open_for_by_actor = next(open_for) and open_for,
})
