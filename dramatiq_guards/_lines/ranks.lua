-- The order of a line. A rank is text of one length that sorts by band, then by turn, then by ticket.
--   band    the priority. On a circuit, messages that have failed come after all that have not
--   turn    the tenant's tag (see turns.lua), and a mark that puts a newcomer ahead of others with that tag
--   ticket  the age: hundredths of a millisecond from the start of 2025, and different for each waiter
local request = require('request')

local ranks = {TICKET_LENGTH = 15}
local TICKET_EPOCH = 1735689600000
local BAND_END, TURN_END = 11, 28
local NEWCOMER, REGULAR = '0', '1'
local last_ticket

function ranks.band(priority, claim)
  return string.format('%d%010.0f', claim.failed and 1 or 0, priority + 2 ^ 31)
end

-- With the exponent first, tags of any size sort as text.
function ranks.turn(tag, is_newcomers)
  local text = string.format('%.12e', tag)
  return string.sub(text, -2) .. string.sub(text, 1, 14) .. (is_newcomers and NEWCOMER or REGULAR)
end

ranks.FIRST_TAG = 1
-- A newcomer's turn with that tag, and a turn that sorts after all others.
ranks.FIRST_TURN, ranks.NO_TURN = '001.0000000000000', '999.0000000000001'
-- The least part of a tag that shows in a turn.
ranks.SMALLEST_STEP = 2e-12

function ranks.tag_of(turn)
  return tonumber(string.sub(turn, 3, 16) .. 'e' .. string.sub(turn, 1, 2))
end

function ranks.is_newcomers(turn)
  return string.sub(turn, -1) == NEWCOMER
end

-- A test's frozen clock may give negative tickets, which must sort as text too.
function ranks.ticket_text(ticket)
  return string.format('%015.0f', ticket + request.NEVER)
end

-- The ticket that a text starts with.
function ranks.ticket_from(text)
  return tonumber(string.sub(text, 1, ranks.TICKET_LENGTH)) - request.NEVER
end

function ranks.of(band, turn, ticket)
  return band .. turn .. ranks.ticket_text(ticket)
end

function ranks.band_in(rank)
  return string.sub(rank, 1, BAND_END)
end

function ranks.turn_in(rank)
  return string.sub(rank, BAND_END + 1, TURN_END)
end

function ranks.ticket_in(rank)
  return ranks.ticket_from(string.sub(rank, TURN_END + 1))
end

-- A seat is like a rank, with the tenant in place of the turn. So each tenant's seats are together, oldest first.
function ranks.seat(band, tenant, ticket)
  return ranks.of(band, string.sub(redis.sha1hex(tenant or ''), 1, TURN_END - BAND_END), ticket)
end

function ranks.ticket_at(time)
  local ticket = (time - TICKET_EPOCH) * 100
  assert(math.abs(ticket) < request.NEVER, "The store's clock must be between 1997 and 2053.")
  return ticket
end

function ranks.waited_since(ticket)
  return math.max(0, request.now - TICKET_EPOCH - math.floor(ticket / 100))
end

function ranks.new_ticket()
  local name = request.prefix .. 'ticket'
  last_ticket = last_ticket or tonumber(redis.call('GET', name)) or -request.NEVER
  last_ticket = math.max(last_ticket, ranks.ticket_at(request.now)) + 1
  redis.call('SET', name, last_ticket, 'PX', request.lease_text)
  return last_ticket
end

return ranks
