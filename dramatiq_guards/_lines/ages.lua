-- The sorted set `ages:<address>` has the address's waiters that are not taken, oldest first. It is for operators
-- and metrics. An entry is a ticket and then an id.
local ranks = require('ranks')
local request = require('request')

local ages = {}

function ages.name_of(address)
  return request.prefix .. 'ages:' .. address
end

function ages.entry_of(waiter)
  return ranks.ticket_text(waiter.ticket) .. waiter.id
end

function ages.ticket_in(entry)
  return ranks.ticket_from(entry)
end

function ages.id_in(entry)
  return string.sub(entry, ranks.TICKET_LENGTH + 1)
end

return ages
