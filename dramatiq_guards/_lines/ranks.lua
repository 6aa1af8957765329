-- What waiters are sorted by. Each part is text of one length, so that sorted sets can hold several in one member.
-- So these texts are part of the stored format. records.py has them too, for operators.
--   priority  lower goes first. At a circuit, messages that have failed come after all that have not
--   turn      the tenant's tag (see turns.lua), and a mark that puts a newcomer ahead of others with that tag
--   ticket    the age: hundredths of a millisecond from the start of 2025, and different for each waiter
local request = require('request')

local ranks = {PRIORITY = 11, TURN = 17, TICKET = 15, TENANT = 9}
local TICKET_EPOCH = 1735689600000
local TICKET = request.prefix .. 'ticket'
local last_ticket
-- Formatting a number is slow, and a script meets the same few again and again.
local priority_texts, ticket_texts = {}, {}

function ranks.priority(priority, has_failed)
  priority_texts[priority] = priority_texts[priority] or string.format('%010.0f', priority + 2 ^ 31)
  return (has_failed and '1' or '0') .. priority_texts[priority]
end

function ranks.priority_at(key, needs)
  return ranks.priority(needs.priority, needs.failed and string.find(key, '^circuit:'))
end

function ranks.tenant(name)
  return name and string.sub(redis.sha1hex(name), 1, ranks.TENANT) or '---------'
end

-- A lock's order changes only by a `fair_key` that was given.
function ranks.tenant_at(key, needs)
  return ranks.tenant((needs.fair or not string.find(key, '^lock:')) and needs.tenant or nil)
end

-- A ticket as text that sorts as the number does, even a negative one from a test's clock. Format 2 has the same text.
function ranks.ticket(waiter)
  local ticket = waiter.ticket
  ticket_texts[ticket] = ticket_texts[ticket] or string.format('%015.0f', ticket + request.NEVER)
  return ticket_texts[ticket]
end

-- By priority and age alone. It never changes while the waiter waits, and no two waiters have the same.
function ranks.without_turn(waiter, needs)
  return ranks.priority(needs.ordered and 0 or needs.priority) .. ranks.ticket(waiter) .. waiter.name
end

function ranks.ticket_at(time)
  local ticket = (time - TICKET_EPOCH) * 100
  assert(math.abs(ticket) < request.NEVER, "The store's clock must be between 1997 and 2053.")
  return ticket
end

function ranks.time_of(ticket)
  return math.min(request.now, TICKET_EPOCH + math.floor(ticket / 100))
end

function ranks.waited_since(ticket)
  return request.now - ranks.time_of(ticket)
end

function ranks.new_ticket()
  last_ticket = last_ticket or tonumber(redis.call('GET', TICKET)) or -request.NEVER
  last_ticket = math.max(last_ticket, ranks.ticket_at(request.now)) + 1
  return last_ticket
end

function ranks.save()
  if last_ticket then redis.call('SET', TICKET, last_ticket, 'PX', request.lease_text) end
end

return ranks
